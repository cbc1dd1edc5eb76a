"""The detector across a job's nodes, fed live as `report` feeds it from files."""

from collections.abc import Container, Iterable
from math import inf

from gpumond.analysis.run.merge import CrossNode
from gpumond.analysis.run.names import GpuRef, name_gpus
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.model.finding import HELD_UP, Finding, Verdict
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Allocation, Hold, Job
from gpumond.model.rank import RankSample
from gpumond.model.snapshot import Frame
from gpumond.model.text import agree
from gpumond.top.alerts import Alert, Place
from gpumond.top.update import Update
from gpumond.wording.evidence import describe, of_the_time, sentences
from gpumond.wording.next_steps import Situation, held_up_step, next_step
from gpumond.wording.ranks import causes_text, who


class Across:
    def __init__(self, job_id: str, noun: str, thresholds: Thresholds) -> None:
        self._job_id, self._noun = job_id, noun
        self._detector, self._numbers = Detector(thresholds), CrossNode()
        self._frames: dict[str, Frame] = {}  # by node, renumbered
        self._offsets: dict[str, float] = {}  # by node, from its clock to ours
        self._samples: dict[Place, RankSample] = {}  # the latest of each since the last step
        self._refs: dict[str, GpuRef] = {}  # by the renumbered Card.key
        self.keys: dict[Place, str] = {}  # the reverse
        self.verdict = Verdict()

    def take(self, node: str, update: Update, now: float) -> None:
        if not (status := update.status):
            return
        # The update that came quickest tells best how the clocks differ.
        offset = self._offsets[node] = min(self._offsets.get(node, inf), now - status["time"])
        gpus, holds = [], []
        for one in status["gpus"]:
            card = Card(*(one[name] for name in Card._fields))
            read_at = one["read_at"] + offset if one["up"] else None
            gpus.append(Gpu(card, one["readings"], read_at, fault=one["fault"]))
            if not one["mig"] and len(one["job_ids"]) < 2:  # a shared GPU shows no one job's waits
                holds.append(Hold(card.key))
        frame = self._frame(now, gpus, holds, (one.sample for one in update.ranks))
        frame = self._frames[node] = self._numbers.renumber(node, frame)
        self._samples |= {(node, one.main.pid): one for one in frame.ranks}
        for own, wide in zip(gpus, frame.gpus, strict=True):
            self._refs[wide.card.key] = GpuRef(node, own.card)
            self.keys[node, own.card.index] = wide.card.key

    def step(self, live: Container[str], now: float) -> list[Alert]:
        """The findings that no node could have made alone. The `live` nodes have readings."""
        frames = self._frames
        gpus = (g if n in live else Gpu(g.card) for n, one in frames.items() for g in one.gpus)
        holds = (h for one in frames.values() for job in one.allocation.jobs for h in job.holds)
        frame = self._frame(now, gpus, holds, self._samples.values())
        self._samples, self.verdict = {}, self._detector.step(frame)
        return [
            self._alert(one, live, now)
            for one in self.verdict.findings
            if (one.kind == "throttled" and one.severity != "info")
            or (one.kind in HELD_UP and len({node for node, _ in self._places(one.gpus)}) > 1)
            if any(node in live for node in frames)
        ]

    def _frame(
        self, now: float, gpus: Iterable[Gpu], holds: Iterable[Hold], ranks: Iterable[RankSample]
    ) -> Frame:
        allocation = Allocation((Job(self._job_id, tuple(holds)),))
        return Frame(now, tuple(gpus), allocation, ranks=tuple(ranks))

    def _places(self, cards: Iterable[Card]) -> frozenset[Place]:
        refs = (self._refs[card.key] for card in cards)
        return frozenset((node or "", card.index) for node, card in refs)

    def _named(self, cards: Iterable[Card]) -> str:
        return name_gpus((self._refs[card.key] for card in cards), True, self._noun)

    def _alert(self, finding: Finding, live: Container[str], now: float) -> Alert:
        refs = self._refs
        ranks = [one._replace(gpu=one.gpu and refs[one.gpu.key].card) for one in finding.processes]
        late, suspects = [one for one in ranks if one.suspect], self._named(finding.suspects)
        cards = tuple(refs[card.key].card for card in finding.suspects)
        if finding.kind in HELD_UP:
            others = (card for card in finding.gpus if card not in finding.suspects)
            waiters = [card for card in others if refs[card.key].node in live]
            nodes = {one.node for one in late}
            awaited = f"{who(late)} on {nodes.pop()}" if len(nodes) == 1 else suspects
            share = f" {of_the_time(finding.waiting_ratio)}" if finding.waiting_ratio else ""
            whom = f" for {awaited}" if awaited else ", and no GPU stands out"
            evidence = sentences(
                "No work is done." * (finding.kind == "hang"),
                f"{self._named(waiters)} {agree(waiters, 'wait')}{share}{whom}." * bool(waiters),
                causes_text(ranks),
            )
            case = Situation(suspects, ranks, False, finding.job_id, all_nodes=True)
            advice = held_up_step(finding.kind, finding.cause, case, cards)
        else:
            own = finding._replace(gpus=cards, suspects=cards)
            evidence, advice = describe(own), next_step(own, owner=True)
        return Alert(
            finding.severity,
            finding.kind,
            finding.job_id,
            now - finding.start,
            evidence,
            advice,
            self._places(finding.gpus),
            self._places(finding.suspects),
            frozenset((one.node or "", one.pid) for one in late),
        )

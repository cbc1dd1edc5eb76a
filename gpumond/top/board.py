"""All that is known of the nodes now. It has no clock and does no I/O."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple, cast

from gpumond.analysis.why import Answer
from gpumond.daemon.client import WATCH_SECONDS, why_unread
from gpumond.detect.constants import BUCKET_SECONDS, RECENT_SECONDS
from gpumond.detect.thresholds import Thresholds
from gpumond.export.status_schema import StatusJson
from gpumond.model.shares import STATES, shares, split_json
from gpumond.model.snapshot import Json
from gpumond.model.split import TimeSplit
from gpumond.model.text import span
from gpumond.top import alerts
from gpumond.top.across import Across
from gpumond.top.update import LiveRank, Update

STALE_SECONDS = 5 * WATCH_SECONDS  # longer than a hung call to the driver holds a reading up
HISTORY = 60  # stretches of BUCKET_SECONDS

Shares = dict[str, float]  # as `shares` gives them


class LiveGpu(NamedTuple):
    status: Json
    shares: Shares  # of about the last minute
    history: list[Shares]  # the oldest first
    ranks: list[LiveRank]


class LiveNode(NamedTuple):
    name: str
    problem: str | None = None  # why nothing is known of its GPUs now
    status: Json = {}
    gpus: Sequence[LiveGpu] = ()
    others: Sequence[LiveRank] = ()  # the ranks that are on no known GPU
    unchecked: Sequence[str] = ()


class _Trail:
    """A GPU's running total of time, cut into stretches of equal length."""

    def __init__(self) -> None:
        self._total: TimeSplit | None = None
        self._open = TimeSplit()
        self._closed: deque[Shares] = deque(maxlen=HISTORY)
        self._unsplit = False

    def add(self, total: TimeSplit, unsplit: bool) -> None:
        if self._total is not None and total.total >= self._total.total:  # or its daemon is new
            self._open = self._open.plus(total.plus(self._total, -1))
        self._total, self._unsplit = total, unsplit
        if (seconds := self._open.total + WATCH_SECONDS / 2) >= BUCKET_SECONDS:
            stretches = min(HISTORY, int(seconds // BUCKET_SECONDS))
            self._closed += [_shares(self._open, unsplit)] * stretches
            self._open = TimeSplit()

    def stretches(self) -> list[Shares]:
        return [*self._closed, *filter(None, [_shares(self._open, self._unsplit)])]


class Board:
    def __init__(
        self, job_id: str, nodes: Sequence[str], thresholds: Thresholds, noun: str = "node"
    ) -> None:
        """`job_id` is empty for a whole node. `noun` is what the job calls its nodes."""
        self.noun = noun
        self.job_id, self.nodes = job_id, {name: LiveNode(name, "starting") for name in nodes}
        self.alerts: list[alerts.Alert] = []
        self.updates = dict.fromkeys(nodes, 0)  # how many each node has sent
        self.is_simulated = False
        self._answer = -inf, Answer(job_id, [])  # the latest stacks, with their time
        self.late: set[alerts.Place] = set()  # by pid
        self._latest: dict[str, tuple[float, Update]] = {}
        self._across = Across(job_id, noun, thresholds) if len(nodes) > 1 else None
        self._trails: dict[object, _Trail] = defaultdict(_Trail)
        self._judged_at, self._began = -inf, inf

    def take(self, node: str, update: Update, now: float) -> None:
        self._latest[node] = now, update
        self.updates[node] += 1
        if update.status:
            self.is_simulated |= update.status["source"] == "demo"
            for gpu in update.status["gpus"]:
                total = TimeSplit(*(gpu[f"{state}_seconds"] or 0 for state in STATES))
                self._trails[node, gpu["index"]].add(total, bool(gpu["recent"]["unsplit_seconds"]))
        if self._across:
            self._across.take(node, update, now)
        else:
            self._judged_at = -inf

    def take_answer(self, answer: Answer, now: float) -> None:
        """Stacks can show a late rank where the GPUs do not, as when ranks share one."""
        self._answer, self._judged_at = (now, answer), -inf

    def give_up(self, nodes: Iterable[str], problem: str) -> None:
        self._latest |= dict.fromkeys(nodes, (inf, Update(None, problem=problem)))
        self._judged_at = -inf

    def judge(self, now: float, at_once: bool = False) -> None:
        """Brings `nodes` and `alerts` up to date, about once a second."""
        if now - self._judged_at < WATCH_SECONDS / 2 and not at_once:
            return
        self._judged_at, self._began = now, min(self._began, now)
        problems = {name: self._problem(name, now) for name in self.nodes}
        wide = []
        if across := self._across:
            wide = across.step({name for name, problem in problems.items() if not problem}, now)
            for key, total in across.verdict.totals.items():
                self._trails[key].add(total, key in across.verdict.unsplit)
        for name, problem in problems.items():
            self.nodes[name] = LiveNode(name, problem) if problem else self._node(name)
        local = [
            alerts.of_node(name, finding, update.status["time"])
            for name, (at, update) in self._latest.items()
            if update.status and now - at < STALE_SECONDS
            for finding in (*update.status["findings"], *update.status["faults_before_pause"])
        ]
        taken, answer = self._answer
        self.alerts = [
            alerts.with_answer(one, answer, now - taken)
            if self.job_id or one.job_id in (None, answer.job_id)
            else one
            for one in alerts.joined(local, wide)
        ]
        self.late = {place for alert in self.alerts for place in alert.late}
        self.late |= alerts.late_in(answer) if now - taken < RECENT_SECONDS else set()

    def _problem(self, name: str, now: float) -> str | None:
        at, update = self._latest.get(name, (self._began, Update(None, problem="starting")))
        if not update.status and (name in self._latest or now - at < STALE_SECONDS):
            return update.problem
        if not update.status or now - at >= STALE_SECONDS:
            return f"no answer for {span(now - at)}"
        if update.status["paused_until"] is not None:
            return "gpumond is paused; `gpumond resume` ends that"
        return None if update.status["nvml"]["up"] else why_unread(cast(StatusJson, update.status))

    def _node(self, name: str) -> LiveNode:
        _, update = self._latest[name]
        status, gpus = update.status or {}, []
        ranks = [one for one in update.ranks if one.sample.main.state != "gone"]
        ranks.sort(key=lambda one: (one.sample.rank is None, one.sample.rank))
        for gpu in status["gpus"]:
            split, trail = shares(gpu["recent"]), self._trails[name, gpu["index"]]
            # When all of a node's GPUs wait alike, it may take the other nodes to show that.
            if self._across and gpu["up"] and (key := self._across.keys.get((name, gpu["index"]))):
                verdict = self._across.verdict
                wide = _shares(verdict.recent.get(key, TimeSplit()), key in verdict.unsplit)
                if wide.get("waiting", 0) > split.get("waiting", 0) + 0.05:
                    split, trail = wide, self._trails[key]
            own = [r for r in ranks if r.sample.gpus[:1] == (gpu["uuid"] or str(gpu["index"]),)]
            gpus.append(LiveGpu(gpu, split, trail.stretches(), own))
        others = [one for one in ranks if not one.sample.gpus]
        return LiveNode(name, None, status, gpus, others, [*status["unchecked"], *update.notes])


def _shares(split: TimeSplit, unsplit: bool) -> Shares:
    return shares(split_json(split, split.working * unsplit))

"""The findings of the nodes and of the detector across them, in one form and each only once."""

from collections.abc import Sequence
from typing import NamedTuple

from gpumond.analysis.run.names import GpuRef, name_gpus
from gpumond.analysis.why import Answer
from gpumond.model.finding import HELD_UP, IMBALANCES
from gpumond.model.gpu import Card
from gpumond.model.text import span
from gpumond.wording.findings import FindingJson, blamed
from gpumond.wording.next_steps import Situation, held_up_step

Place = tuple[str, int]  # a node, and a GPU's index or a pid there
_SEVERITIES = "critical", "warning", "info"


class Alert(NamedTuple):
    severity: str
    kind: str
    job_id: str | None
    seconds: float
    evidence: str
    advice: str
    gpus: frozenset[Place]
    suspects: frozenset[Place]
    late: frozenset[Place]  # by pid

    def heading(self, with_nodes: bool, noun: str) -> str:
        refs = (GpuRef(node, Card(index)) for node, index in sorted(self.suspects or self.gpus))
        facts = (
            f"{self.severity.upper()} {self.kind}",
            self.job_id and not with_nodes and f"job {self.job_id}",
            f"{'suspect ' * bool(self.suspects)}{name_gpus(refs, with_nodes, noun)}",
            f"for {span(self.seconds)}",
        )
        return ", ".join(fact for fact in facts if fact)


def of_node(node: str, finding: FindingJson, now: float) -> Alert:
    suspects = finding["suspects"] if finding["kind"] in HELD_UP else blamed(finding)
    return Alert(
        finding["severity"],
        finding["kind"],
        finding["job_id"],
        now - finding["start"],
        finding["evidence"],
        finding["advice"],
        frozenset((node, index) for index in finding["gpus"]),
        frozenset((node, index) for index in suspects),
        frozenset((node, one["pid"] or 0) for one in finding["processes"] if one["suspect"]),
    )


def with_answer(alert: Alert, answer: Answer, age: float) -> Alert:
    """Stacks that were taken during a hang may name the rank that its GPUs could not."""
    if alert.kind != "hang" or age > alert.seconds or alert.late or not answer.suspects:
        return alert
    case = Situation("", answer.diagnoses, False, answer.job_id, all_nodes=True)
    return alert._replace(advice=held_up_step(alert.kind, None, case), late=late_in(answer))


def late_in(answer: Answer) -> frozenset[Place]:
    return frozenset((one.node or "", one.pid) for one in answer.suspects)


def joined(local: Sequence[Alert], wide: Sequence[Alert]) -> list[Alert]:
    """The gravest first. As in `report`, what all nodes show replaces a node's part of it."""
    # Beside a node that works on, one that hangs also seems to wait for it.
    hung = {gpu for one in local if one.kind == "hang" for gpu in one.gpus}
    wide = [one for one in wide if one.kind not in IMBALANCES or not hung & one.gpus]
    alerts = [*wide, *(own for own in local if not any(_covers(one, own) for one in wide))]
    return sorted(alerts, key=lambda one: (_SEVERITIES.index(one.severity), not one.suspects))


def _covers(wide: Alert, own: Alert) -> bool:
    if own.kind == "waiting":
        return wide.kind in HELD_UP and own.gpus <= wide.gpus
    if own.kind in IMBALANCES:
        return wide.kind in (*IMBALANCES, "hang") and own.suspects <= wide.suspects
    return own.kind == wide.kind and own.gpus <= wide.gpus and own.suspects <= wide.suspects

"""What the readings of a job leave open, so that silence never passes for "all is well"."""

from collections.abc import Iterable, Iterator

from gpumond.detect import constants as c
from gpumond.detect.conditions import Condition
from gpumond.detect.gpu_state import GpuState, cards
from gpumond.detect.node import Node
from gpumond.detect.waiting.group import Group
from gpumond.detect.waiting.hang import find_standstill
from gpumond.detect.waiting.modes import has_sign_of_hang
from gpumond.detect.waiting.peers import Rank
from gpumond.model.finding import HELD_UP, Finding, Reason, State, Unchecked


def state(gpu: GpuState, threshold: float) -> State:
    """A label for the moment. The time split has the figures."""
    if gpu.mode == "spinning":
        return "waiting"
    if gpu.is_unused:
        return "idle"
    if gpu.mode == "unknown" or gpu.is_unclear:
        return "unknown"
    recent, last = gpu.recent_split, gpu.bucket.split
    waits = recent.waiting and recent.waiting >= threshold * recent.observed
    return "waiting" if waits and (last.waiting or not last.observed) else "working"


def set_aside_training(
    node: Node, now: float, conditions: list[Condition]
) -> tuple[list[Condition], list[Unchecked]]:
    """Links that may yet come up are neither a finding nor known to be well."""
    early = [
        one for one in conditions if one.may_be_training and node.may_be_training(one.gpus, now)
    ]
    if not early:
        return conditions, []
    gpus = cards(node.gpus[card.key] for one in early for card in one.gpus)
    return [one for one in conditions if one not in early], [Unchecked("training", gpus)]


def open_questions(group: Group, threshold: float) -> Iterator[Unchecked]:
    found: dict[Reason, list[GpuState]] = {}
    standstill = None if group.shared else find_standstill(group.members)
    if standstill and not group.hang.finding:
        seconds = standstill.spinning[0].history.edges[-1] - standstill.start
        yield Unchecked(
            group.hang.doubt(standstill) or "spinning", cards(standstill.spinning), seconds
        )
    explained = standstill or group.hang.finding or group.imbalance.finding
    for gpu in group.gpus:
        reason = _lacks(gpu, group) or (None if explained else _doubt(gpu, group, threshold))
        if reason := reason or (None if standstill else gpu.doubt):
            found.setdefault(reason, []).append(gpu)
    for reason, gpus in found.items():
        yield Unchecked(reason, cards(gpus))


def is_answered(question: Unchecked, findings: Iterable[Finding]) -> bool:
    """By a finding that was carried over, which its job's own checks do not know of."""
    kinds = {"spinning": ("hang",), "spin_or_work": ("hang",), "no_suspect": HELD_UP}
    return any(
        finding.kind in kinds.get(question.reason, ()) and set(question.gpus) <= set(finding.gpus)
        for finding in findings
    )


def _lacks(gpu: GpuState, group: Group) -> Reason | None:
    if gpu.gpu.read_at is None:
        return "unread"
    if gpu.is_unused:
        return None
    if group.shared and not gpu.gpu.instances:
        return "shared"
    if gpu.recent is None:
        return "no_power" if gpu.recent_split.observed or gpu.utilizations else "no_utilization"
    return "few_readings" if gpu.recent.samples < c.MIN_SAMPLES else None


def _doubt(gpu: GpuState, group: Group, threshold: float) -> Reason | None:
    if gpu.is_unclear:
        return "spin_or_work" if has_sign_of_hang(gpu) else None
    if gpu.recent_split.waiting and state(gpu, threshold) == "waiting":
        return None if group.waiting.finding else "no_suspect"
    peer, window = group.least_busy, gpu.recent
    if not peer or not window or window.busy < c.BUSY or gpu.recent_split.waiting:
        return None
    if gpu.limit or not c.IDLE < peer.window.busy <= window.busy - threshold:
        return None
    rank = Rank(gpu, window)
    same = group.peers.does_same_work(rank, peer)
    return "stall_or_cap" if same and group.peers.beyond_chance(rank, peer, c.HINT_SIGMAS) else None

"""The `gpu_fault` findings that XIDs raise, and what ends them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpumond.detect.conditions import Condition
from gpumond.detect.node import Node
from gpumond.model.evidence import XidCount, XidProof
from gpumond.model.gpu import Card, Gpu, Values
from gpumond.model.job import Allocation
from gpumond.model.xids import XidActions, cause_of

# Not the volatile ECC counts, which `nvidia-smi -p 0` zeroes without a reset.
ENERGY, REMAP, ACTION = "energy_joules_total", "row_remap_pending", "recovery_action"
_RESET_ACTIONS = 1, 2, 4, 6, 7  # 3 and 5 can end without a reset
RECUR_SECONDS = 7 * 86400.0  # the next user's job may start days later


class SeenXid(NamedTuple):
    card: Card
    code: int
    times: int
    first: float
    last: float
    job_id: str | None = None
    marks: Values = {}  # the latest of the readings that would show a reset
    uids: frozenset[int] = frozenset()  # the users who held the GPU each time; never shown
    proof: XidProof | None = None  # that a program is not to blame
    interrupted: bool = True  # the GPU has gone unread since; NVML, while open, blocks a reset


def users_of(looks: Sequence[tuple[Gpu, Allocation]]) -> frozenset[int]:
    """Whose programs may have been on a GPU at any of these moments. Empty if that is in doubt."""
    uids = set()
    for gpu, allocation in looks:
        jobs = allocation.holders(gpu.card.key)
        for job in jobs:
            # A process's uid that has no name may be one of many that a container gives a user.
            if job.uid is None or (not job.listed and job.user == str(job.uid)):
                return frozenset()
            uids.add(job.uid)
        owners = filter(None, (allocation.owners.get(one.pid) for one in gpu.processes or ()))
        if {one.user for one in owners if not one.infrastructure} - {job.user for job in jobs}:
            return frozenset()
    return frozenset(uids)


class XidMemory:
    """An XID that calls for a reset stands until there was one, and any other for `seconds`.

    One that a program may have raised is remembered for longer, to see whether it recurs.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds, self.actions = seconds, XidActions()
        self.seen: dict[tuple[str, int], SeenXid] = {}  # by Card.key and code

    def note(self, gpu: Gpu, job_id: str | None, uids: frozenset[int], now: float) -> bool:
        """Returns whether any of the GPU's XIDs is a finding."""
        faults = [xid for xid in gpu.xids if self.actions.of(xid.code) != "ignore"]
        for code, time in faults:
            seen = self.seen.get((gpu.card.key, code)) or SeenXid(gpu.card, code, 0, time, now)
            if not self.stands(seen, now):
                seen = seen._replace(times=0, first=time, job_id=None)
            if uids and self._blames_job(seen):
                common = uids & seen.uids if seen.uids else uids
                seen = seen._replace(uids=common, proof=None if common else "users")
            hit = job_id or seen.job_id  # it may repeat after its job
            self.seen[gpu.card.key, code] = seen._replace(
                times=seen.times + 1, last=now, job_id=hit, marks={}, interrupted=False
            )
        return bool(faults)

    def forget(self, key: str) -> None:
        self.seen = {name: seen for name, seen in self.seen.items() if name[0] != key}

    def needs_reset(self, seen: SeenXid) -> bool:
        action = self.actions.of(seen.code)
        return action == "drain" or (action == "recur" and seen.proof is not None)

    def stands(self, seen: SeenXid, now: float) -> bool:
        """Whether it is a finding now."""
        is_recent = now - seen.last < self.seconds and self.actions.of(seen.code) != "ignore"
        return is_recent or self.needs_reset(seen)

    def conditions(self, node: Node, now: float) -> Iterator[Condition]:
        for key, old in list(self.seen.items()):
            state = node.gpus.get(old.card.key)
            if seen := self._kept(old, state.gpu if state else Gpu(old.card), now):
                seen = self.seen[key] = seen._replace(card=state.card) if state else seen
                if self.stands(seen, now):
                    yield self._condition(seen)
            else:
                del self.seen[key]

    def _kept(self, seen: SeenXid, gpu: Gpu, now: float) -> SeenXid | None:
        asks = gpu.values.get(ACTION) in _RESET_ACTIONS or gpu.fault == "reset_needed"
        if asks and self._blames_job(seen) and self.stands(seen, now):
            seen = seen._replace(proof="driver")
        if self.needs_reset(seen) or (self._blames_job(seen) and now - seen.last < RECUR_SECONDS):
            return _unless_reset(seen, gpu)
        return seen if self.stands(seen, now) else None

    def _blames_job(self, seen: SeenXid) -> bool:
        return self._cause(seen) == "xid_of_job"

    def _cause(self, seen: SeenXid) -> str:
        return cause_of(seen.code, self.actions.of(seen.code), seen.proof is not None)

    def _condition(self, seen: SeenXid) -> Condition:
        cause = self._cause(seen)
        return Condition(
            "gpu_fault",
            (seen.card.key, seen.code, seen.job_id, cause),  # the next job it hits is named too
            "critical" if self.needs_reset(seen) else "warning",
            cause,
            (seen.card,),
            XidCount(seen.code, seen.times, seen.proof),
            seen.job_id,
            start=seen.first,
            lingers=False,
        )


def _unless_reset(seen: SeenXid, gpu: Gpu) -> SeenXid | None:
    if gpu.read_at is None:
        return seen._replace(interrupted=True)
    old, new = seen.marks, {n: gpu.values[n] for n in (ENERGY, REMAP, ACTION) if n in gpu.values}
    if seen.interrupted and new.get(ACTION) not in _RESET_ACTIONS:
        if (
            (ENERGY in new and new[ENERGY] < old.get(ENERGY, 0))
            or (old.get(REMAP) and new.get(REMAP) == 0)
            or (old.get(ACTION) in _RESET_ACTIONS and new.get(ACTION) == 0)
        ):
            return None
        if not new.keys() >= old.keys():  # the slower readings are yet to come
            return seen
    return seen._replace(marks={**old, **new}, interrupted=False)

"""A job's steps on this node, and whether their processes are stopped."""

from collections.abc import Iterable
from typing import NamedTuple

from gpumond.host.procfs import Procfs

LASTING_STEPS = frozenset({"batch", "extern", "interactive"})


class Steps(NamedTuple):
    # Each step's name (empty for the job's cgroup) and inode, which changes if it is recreated.
    ids: frozenset[tuple[str, int]] = frozenset()
    uid: int | None = None

    @property
    def lasting(self) -> set[tuple[str, int]]:
        """The steps that exist for the whole life of the job."""
        return {step for step in self.ids if step[0] in LASTING_STEPS}

    def continues(self, earlier: "Steps") -> bool:
        """False after a requeue: the job keeps its id, but its steps are new and count from 0."""
        if not self.ids or not earlier.ids or self.ids & earlier.ids:
            return True
        if self.lasting or earlier.lasting:
            return False
        return min(self._numbers(), default=-1) > max(earlier._numbers(), default=-1)

    def _numbers(self) -> list[int]:
        names = (step.partition("+")[0] for step, _ in self.ids)
        return [int(step) for step in names if step.isdecimal()]


def all_stopped(pids: Iterable[int], procfs: Procfs) -> bool:
    """Whether there are processes and all are stopped, except the extern step's `sleep`."""
    stopped = False
    for task in filter(None, map(procfs.task, pids)):
        if not task.stopped and (task.uid, task.name) != (0, "sleep"):
            return False
        stopped |= task.stopped
    return stopped

"""What a job leaves on a node, and whether two sightings are of the same run of it."""

from typing import NamedTuple

LASTING_STEPS = frozenset({"batch", "extern", "interactive"})


class Steps(NamedTuple):
    # A step's name (empty for the job's own cgroup), and a number that a new one would not have.
    marks: frozenset[tuple[str, int]] = frozenset()
    uid: int | None = None

    @property
    def lasting(self) -> set[tuple[str, int]]:
        """The marks that stay for as long as the job does."""
        return {mark for mark in self.marks if mark[0] in LASTING_STEPS}

    def continues(self, earlier: "Steps") -> bool:
        """A requeued job keeps its id, but makes its steps anew and counts them from 0 again."""
        if not self.marks or not earlier.marks or self.marks & earlier.marks:
            return True
        if self.lasting or earlier.lasting:
            return False
        return min(self._numbers(), default=-1) > max(earlier._numbers(), default=-1)

    def _numbers(self) -> list[int]:
        steps = (step.partition("+")[0] for step, _ in self.marks)
        return [int(step) for step in steps if step.isdecimal()]

"""Whose stack is taken next, when there is not the time to take them all."""

from collections.abc import Container, Iterator, Sequence

from gpumond.model.rank import RankSample

SUSPECTS_SHARE = 0.75  # the rest shows where their peers wait


class Turns:
    """Stride scheduling. A rank's loaders have as many turns in all as the rank itself.

    The order ignores what a process is doing, so its stacks are a fair sample of its time.
    """

    def __init__(self) -> None:
        self._due: dict[int, float] = {}  # by pid, in turns
        self._now = 0.0

    def order(
        self, samples: Sequence[RankSample], suspects: Container[str], refused: Container[int]
    ) -> Iterator[int]:
        """Each pid once at most; a pid that is not asked for keeps its turn."""
        shares = {pid: share for pid, share in _shares(samples, suspects) if pid not in refused}
        # New loaders, as at each epoch, queue up behind one another and not before their rank.
        for sample in samples:
            for place, pid in enumerate(t.pid for t in sample.loaders if t.pid in shares):
                self._due.setdefault(pid, self._now + place / len(sample.loaders) / shares[pid])
        # A process that has just become a suspect does not wait out its old stride.
        due = {
            pid: min(self._due.get(pid, self._now), self._now + 1 / share)
            for pid, share in shares.items()
        }
        self._due, left = due, set(due)
        while left:
            pid = min(left, key=lambda pid: (due[pid], -shares[pid]))
            left.remove(pid)
            self._now = min(due.values())
            due[pid] = min(due[pid], self._now + 1 / shares[pid]) + 1 / shares[pid]
            yield pid


def _shares(samples: Sequence[RankSample], suspects: Container[str]) -> Iterator[tuple[int, float]]:
    odd = [any(key in suspects for key in sample.gpus) for sample in samples]
    for sample, suspect in zip(samples, odd, strict=True):
        share = (SUSPECTS_SHARE if suspect else 1 - SUSPECTS_SHARE) / odd.count(suspect)
        if sample.main.state != "gone":
            yield sample.main.pid, share
        yield from ((loader.pid, share / len(sample.loaders)) for loader in sample.loaders)

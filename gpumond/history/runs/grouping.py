"""Tells which recordings and logs are of one run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import inf
from typing import Any

from gpumond.model.snapshot import Frame, Origin

# Tasks of one run start within this time, and nodes' clocks differ by less. Slurm holds a
# requeued job back for two minutes.
SLACK_SECONDS = 60


class Extent:
    """When, where and for which job a file was written. It is known once its frames have passed."""

    def __init__(self, name: str, origin: Origin) -> None:
        """A file of several nodes has an extent for each."""
        self.name, self.origin = name, origin
        self.start, self.end = inf, -inf
        self.gpus: set[object] = set()
        self._jobs: set[str] = set()
        self._own_job: str | None = None

    def watch(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        allocation, seen, node = None, -1, self.origin.node
        for frame in frames:
            self.start, self.end = min(self.start, frame.time), frame.time
            if frame.allocation is not allocation or len(frame.gpus) != seen:
                allocation, seen = frame.allocation, len(frame.gpus)
                self._own_job = self._own_job or allocation.own_job
                self._jobs.update(job.id for job in allocation.jobs if job.id and job.scheduled)
                cards = (gpu.card for gpu in frame.gpus)
                self.gpus.update(c.uuid or (node, c.index) for c in cards if c.uuid or node)
            yield frame

    @property
    def job(self) -> str | None:
        """The scheduler's id, if the file is of one job."""
        return self._own_job or (min(self._jobs) if len(self._jobs) == 1 else None)

    @property
    def is_of_a_program(self) -> bool:
        """A node's log, by contrast, may go on through many runs."""
        return bool(self.origin.command or self.job)

    @property
    def has_clock(self) -> bool:
        """False where its times count from its own start."""
        return self.origin.dated or self.start > SLACK_SECONDS


Run = list[Extent]


def split_runs(files: Sequence[Extent]) -> list[Run]:
    """The earliest run first. Within a run, the files keep their order."""
    runs: list[Run] = []
    # Programs mark the runs out. Of logs the short go first, so that a long one joins no two.
    programs = sorted((f for f in files if f.is_of_a_program), key=lambda f: f.start)
    logs = sorted((f for f in files if not f.is_of_a_program), key=lambda f: f.end - f.start)
    for file in *programs, *logs:
        fitting = [
            run
            for run in runs
            if any(_together(file, other) for other in run)
            and not any(_apart(file, other) for other in run)
        ]
        if len(fitting) == 1 or (fitting and file.is_of_a_program):
            max(fitting, key=lambda run: max(_likeness(file, other) for other in run)).append(file)
        elif fitting and not _any_apart(joined := [other for run in fitting for other in run]):
            runs = [run for run in runs if run not in fitting] + [[*joined, file]]
        else:
            runs.append([file])
    place = {file: n for n, file in enumerate(files)}
    runs = [sorted(run, key=place.__getitem__) for run in runs]
    return sorted(runs, key=lambda run: (min(file.start for file in run), place[run[0]]))


def split_traces(ranks: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """From a report's rows of ranks. A rank's second trace, by name, is of a second run."""
    rank_of = {row["file"]: (row["rank"], row["device"]) for row in ranks}
    seen: Counter[object] = Counter()
    runs: dict[int, list[str]] = {}
    for path, rank in sorted(rank_of.items()):
        seen[rank] += 1
        runs.setdefault(1 if rank[0] is None else seen[rank], []).append(path)
    return list(runs.values())


def _gap(a: Extent, b: Extent) -> float:
    """Negative where they overlap."""
    return max(a.start, b.start) - min(a.end, b.end)


def _together(a: Extent, b: Extent) -> bool:
    return _gap(a, b) <= (SLACK_SECONDS if a.job and a.job == b.job else 0)


def _apart(a: Extent, b: Extent) -> bool:
    if (a.origin.dated, a.origin.simulated) != (b.origin.dated, b.origin.simulated):
        return True
    if a.job and b.job and a.job != b.job:
        return True
    same_gpus = not a.gpus.isdisjoint(b.gpus)
    if same_gpus and (_gap(a, b) > 0 or not (a.has_clock or b.has_clock)):
        return True
    if (a.job and b.job) or not (a.origin.command and b.origin.command):
        return False
    # With no scheduler to say so, programs on one node are tasks of one run if they start alike.
    alike = a.origin.command == b.origin.command and abs(a.start - b.start) <= SLACK_SECONDS
    return (same_gpus or a.origin.node == b.origin.node) and not alike


def _any_apart(files: Sequence[Extent]) -> bool:
    """For files that a log would join. Programs that were not together stay apart."""
    programs = any(file.is_of_a_program for file in files)
    return programs or any(_apart(a, b) for n, a in enumerate(files) for b in files[:n])


def _likeness(a: Extent, b: Extent) -> tuple[bool, float]:
    return a.origin.command == b.origin.command, -abs(a.start - b.start) - abs(a.end - b.end)

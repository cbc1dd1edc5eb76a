"""What the Flight Recorder dumps of a run show."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpumond.detect.ranks.places import place_of
from gpumond.model.rank import HostCause
from gpumond.traces.flight.blame import Root, roots
from gpumond.traces.flight.dump import Entry
from gpumond.traces.flight.folder import Run, read_run
from gpumond.traces.flight.groups import groups_of, world_of
from gpumond.traces.flight.stalls import Survey, survey


class DumpedRank(NamedTuple):
    rank: int
    suspect: bool
    cause: HostCause | None
    call: Entry | None  # that it waits in, or else the last one that it made


class FlightResult(NamedTuple):
    run: Run
    world: range  # the job's ranks
    survey: Survey
    roots: Sequence[Root]

    @property
    def start(self) -> float:
        return min(entry.time for root in self.roots for entry in root.stall.waiting.values())

    def ranks(self) -> Iterator[DumpedRank]:
        calls = {rank: dump.last for rank, dump in self.run.dumps.items()}
        waits = [pair for stall in self.survey.stalls for pair in stall.waiting.items()]
        calls.update(sorted(waits, key=lambda pair: -pair[1].order))
        blamed = {rank: root.cause for root in reversed(self.roots) for rank in root.suspects}
        for rank in sorted(calls.keys() | blamed):
            differs = blamed.get(rank) in ("mismatched", "deadlock")
            cause: HostCause | None = "other_collective" if differs else None
            yield DumpedRank(rank, rank in blamed, cause, calls.get(rank))


def read_dumps(paths: Sequence[str]) -> FlightResult:
    run = read_run(paths, lambda stack: place_of(stack).own)
    found = survey(run.dumps, groups_of(run.dumps))
    return FlightResult(run, world_of(run.dumps), found, roots(found.stalls))

"""What the Flight Recorder dumps of a run show."""

from collections.abc import Sequence
from typing import NamedTuple

from gpumond.detect.ranks.places import spot_of
from gpumond.traces.flight.blame import Cause, Root, roots
from gpumond.traces.flight.dump import Entry
from gpumond.traces.flight.folder import Run, read_run
from gpumond.traces.flight.groups import groups_of, world_of
from gpumond.traces.flight.stalls import Survey, survey


class FlightResult(NamedTuple):
    run: Run
    world: range  # the job's ranks
    survey: Survey
    roots: Sequence[Root]

    @property
    def start(self) -> float:
        return min(entry.time for root in self.roots for entry in root.stall.waiting.values())

    def calls(self) -> dict[int, Entry | None]:
        """For each rank, the call that it waits in, or else the last one that it made."""
        calls = {rank: dump.last for rank, dump in self.run.dumps.items()}
        waits = [pair for stall in self.survey.stalls for pair in stall.waiting.items()]
        return calls | dict(sorted(waits, key=lambda pair: -pair[1].order))

    def suspects(self) -> dict[int, Cause]:
        return {rank: root.cause for root in reversed(self.roots) for rank in root.suspects}


def read_dumps(paths: Sequence[str]) -> FlightResult:
    run = read_run(paths, lambda stack: spot_of(stack).own)
    found = survey(run.dumps, groups_of(run.dumps))
    return FlightResult(run, world_of(run.dumps), found, roots(found.stalls))

"""Reads logs and recordings, and makes one summary for each run that they hold."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from stat import S_ISREG
from typing import IO, NamedTuple, Protocol

from gpumond.analysis.run.merge import summarize
from gpumond.analysis.run.summary import Summary
from gpumond.detect.thresholds import Thresholds
from gpumond.history.options import LogOptions, Remarks
from gpumond.history.reader import Log, read_log, read_nodes
from gpumond.history.runs.files import MAX_FILES, find_copies
from gpumond.history.runs.grouping import Extent, Run, split_runs
from gpumond.history.runs.nodes import InputFile
from gpumond.model.errors import UserError
from gpumond.model.snapshot import Frame, Origin
from gpumond.traces.flight.load import is_a

Progress = Callable[[Sequence[str], str], AbstractContextManager[None]]  # from paths and a label


class ChoosesThresholds(Protocol):
    def of_run(self, origins: Iterable[Origin]) -> Thresholds: ...
    def notes(self, origin: Origin, chosen: Thresholds) -> list[str]: ...


class _Source(NamedTuple):
    """One node's part of a file."""

    of_file: Remarks
    of_node: Remarks  # the same, unless the file holds several nodes
    read_again: Callable[[Remarks], Log]


class RunReader:
    def __init__(
        self, options: LogOptions, choice: ChoosesThresholds, merge: bool, compare: bool
    ) -> None:
        self._options, self._choice, self._merge, self._compare = options, choice, merge, compare
        # Both runs of a comparison are judged by the first one's, so that only the runs differ.
        self._baseline: Thresholds | None = None
        self._sources: dict[Extent, _Source] = {}
        self.notes: list[tuple[str, str]] = []  # a path, and what is to be said of it

    def read(self, paths: Sequence[str], progress: Progress) -> list[tuple[Run, Summary]]:
        """A file's end is known only once it is read. So the files are read as one run, which
        they mostly are, and again if they turn out to be several."""
        copies = find_copies(paths)
        self.notes += [(path, f"left out, as a copy of {first}") for path, first in copies.items()]
        if not (paths := [path for path in paths if path not in copies]):
            return []
        with ExitStack() as stack:
            pipes = [p for p in paths if len(paths) > 1 and (p == "-" or not is_a(p, S_ISREG))]
            kept = {path: stack.enter_context(tempfile.TemporaryFile()) for path in pipes}
            with progress(paths, "Reading"):
                extents, whole = self._as_one_run(paths, kept)
            runs = [extents] if self._merge else split_runs(extents)
            self._note_guesses(runs)
            chosen = [self._settle_thresholds(run) for run in runs]
            if whole and len(runs) == 1:
                return [(extents, self._with_remarks(whole, extents))]
            with progress(paths, f"Reading {len(runs)} runs apart"):
                return [
                    (run, self._with_remarks(summarize([*map(self._again, run)], thresholds), run))
                    for run, thresholds in zip(runs, chosen, strict=True)
                ]

    def _with_remarks(self, summary: Summary, run: Run) -> Summary:
        sources = [self._sources[file] for file in run]
        unseen = [
            f"On {file.origin.node or file.name}: {outage}" if len(run) > 1 else outage
            for file, source in zip(run, sources, strict=True)
            for outage in source.of_node.unchecked()
        ]
        for of_file, of_node, _ in sources:
            unseen += of_file.unchecked() if of_file is not of_node else []
        offsets = tuple(source.of_node.clock_offset for source in sources)
        return summary._replace(clock_offsets=offsets, unseen=tuple(dict.fromkeys(unseen)))

    def _thresholds(self, run: Run) -> Thresholds:
        return self._baseline or self._choice.of_run(file.origin for file in run)

    def _settle_thresholds(self, run: Run) -> Thresholds:
        chosen = self._thresholds(run)
        if self._compare:
            self._baseline = chosen
        for file in run:
            self.notes += [(file.name, note) for note in self._choice.notes(file.origin, chosen)]
        return chosen

    def _as_one_run(
        self, paths: Sequence[str], kept: Mapping[str, IO[bytes]]
    ) -> tuple[Run, Summary | None]:
        extents, files = [], []
        for path in paths:
            nodes = read_nodes(path, self._options, of_file := Remarks())
            for read in nodes.values():
                origin, frames = read(of_node := Remarks() if len(nodes) > 1 else of_file)
                again = read if len(nodes) > 1 else partial(read_log, path, self._options)
                if len(nodes) == 1 and path in kept:
                    frames, again = _kept(origin, frames, kept[path])
                extents.append(extent := Extent(path, origin))
                self._sources[extent] = _Source(of_file, of_node, again)
                files.append(InputFile(path, origin, extent.watch(frames)))
            if len(files) > MAX_FILES:
                raise UserError(f"a report takes {MAX_FILES} nodes' logs at most")
        whole = None
        if self._merge or len({file.origin.dated for file in files}) == 1:
            whole = summarize(files, self._thresholds(extents))
        for file in files:
            for _ in file.frames:  # those that the summary has not taken
                pass
        notes = (
            (file.name, note)
            for file in extents
            for remarks in (self._sources[file].of_file, self._sources[file].of_node)
            for note in remarks.notes()
        )
        self.notes += dict.fromkeys(notes)
        return extents, whole

    def _again(self, file: Extent) -> InputFile:
        return InputFile(file.name, *self._sources[file].read_again(Remarks()))

    def _note_guesses(self, runs: Sequence[Run]) -> None:
        for first, *others in runs:
            if any(o.name != first.name for o in others) and not (first.has_clock or self._merge):
                note = "has no clock times, and is taken to have started with the other such logs"
                self.notes.append((first.name, f"{note}; if they are two runs, use --compare"))


def _kept(
    origin: Origin, frames: Iterator[Frame], file: IO[bytes]
) -> tuple[Iterator[Frame], Callable[[Remarks], Log]]:
    """A pipe's frames, and a way to read them again. The file has no name, and holds only them."""

    def written() -> Iterator[Frame]:
        for frame in frames:
            pickle.dump(frame, file)
            yield frame

    def replayed() -> Iterator[Frame]:
        file.seek(0)
        with suppress(EOFError):
            while True:
                yield pickle.load(file)

    return written(), lambda _: (origin, replayed())

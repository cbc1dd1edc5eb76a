"""Reads a report's inputs, and makes one report for each run that they hold."""

import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from stat import S_ISREG
from typing import IO

from gpumond.analysis.figures import traced_ranks
from gpumond.analysis.flight import with_dumps
from gpumond.analysis.run.merge import summarize
from gpumond.analysis.run.summary import Summary
from gpumond.cli.inputs import Inputs, Note
from gpumond.cli.progress import progress
from gpumond.cli.thresholds import ThresholdChoice
from gpumond.detect.thresholds import Thresholds
from gpumond.history.options import LogOptions, Remarks
from gpumond.history.reader import Log, read_log, read_nodes
from gpumond.history.runs.files import MAX_FILES, find_copies
from gpumond.history.runs.grouping import Extent, split_runs, split_traces
from gpumond.history.runs.nodes import InputFile
from gpumond.model.errors import UserError
from gpumond.model.snapshot import Frame
from gpumond.traces.flight.load import is_a
from gpumond.traces.formats import read_traces
from gpumond.views.document import document
from gpumond.views.schema import ReportJson
from gpumond.views.several import Reported


class Reader:
    def __init__(
        self,
        options: LogOptions,
        choice: ThresholdChoice,
        merge: bool,
        launches: bool,
        compare: bool,
    ) -> None:
        self._launches, self._compare = launches, compare
        # Both runs of a comparison are judged by the first one's, so that only the runs differ.
        self._baseline: Thresholds | None = None
        self._remarks: dict[Extent, Remarks] = {}
        self._of_file: dict[str, Remarks] = {}
        self._nodes: dict[Extent, Callable[[Remarks], Log]] = {}  # of files that hold several
        self._options, self._choice, self._merge = options, choice, merge
        self.notes: list[Note] = []

    def runs(self, inputs: Inputs) -> list[Reported]:
        """Among several runs, traces and dumps that belong to no recording come last, apart."""
        copies = find_copies(list(inputs.logs))
        self.notes += inputs.notes
        self.notes += [(path, f"left out, as a copy of {first}") for path, first in copies.items()]
        runs = self._summaries([path for path in inputs.logs if path not in copies])
        if not runs or (len(runs) > 1 and (inputs.traces or inputs.dumps)):
            runs.append(([], summarize([], Thresholds())))
        reports = []
        for number, (files, summary) in enumerate(runs, 1):
            paths = list(dict.fromkeys(file.name for file in files))
            traces = [trace for path in paths for trace in inputs.logs[path]]
            offsets = tuple(self._remarks[file].clock_offset for file in files)
            summary = summary._replace(clock_offsets=offsets, unseen=self._outages(files))
            loose, dumps = (inputs.traces, inputs.dumps) if number == len(runs) else ([], [])
            traces += loose
            with progress([*traces, *dumps]):
                try:
                    report = self._document(summary, traces)
                except UserError as error:
                    if loose or not traces:
                        raise
                    # A job that was killed may leave half a trace beside a sound recording.
                    self.notes.append((files[0].name, f"its traces are left out: {error}"))
                    report = document(summary)
                report = with_dumps(report, dumps) if dumps else report
            job = next((file.job for file in files if file.job), None)
            names = [*paths, *traces, *dumps]
            reports.append(Reported(names, job, summary, report))
        return reports if inputs.logs or inputs.dumps else self._traces_apart(reports[0])

    def _outages(self, files: Sequence[Extent]) -> tuple[str, ...]:
        outages = (
            f"On {file.origin.node or file.name}: {outage}" if len(files) > 1 else outage
            for file in files
            for outage in self._remarks[file].unchecked()
        )
        shared = (self._of_file[file.name] for file in files if file in self._nodes)
        return tuple(dict.fromkeys([*outages, *(o for each in shared for o in each.unchecked())]))

    def _traces_apart(self, whole: Reported) -> list[Reported]:
        groups = split_traces(traced_ranks(whole.report))
        paths = [path for group in groups for path in group]
        again = len(paths) == len(whole.files) and all(is_a(path, S_ISREG) for path in paths)
        if self._merge or len(groups) < 2 or not again:
            return [whole]
        groups.sort(key=lambda group: Path(group[0]).stat().st_mtime)
        with progress(paths, f"Reading {len(groups)} runs apart"):
            reports = [self._document(whole.summary, group) for group in groups]
        self.notes = list(dict.fromkeys(self.notes))
        return [
            whole._replace(files=group, report=report)
            for group, report in zip(groups, reports, strict=True)
        ]

    def _document(self, summary: Summary, traces: Sequence[str]) -> ReportJson:
        trace = read_traces(traces, launches=self._launches) if traces else None
        self.notes += trace.notes if trace else ()
        return document(summary, trace)

    def _summaries(self, paths: Sequence[str]) -> list[tuple[list[Extent], Summary]]:
        """A file's end is known only once it is read. So the files are read as one run, which
        they mostly are, and again if they turn out to be several."""
        if not paths:
            return []
        with ExitStack() as stack:
            pipes = [p for p in paths if len(paths) > 1 and (p == "-" or not is_a(p, S_ISREG))]
            kept = {path: stack.enter_context(tempfile.TemporaryFile()) for path in pipes}
            with progress(paths):
                extents, whole = self._as_one_run(paths, kept)
            runs = [extents] if self._merge else split_runs(extents)
            self._note_guesses(runs)
            chosen = [self._settle_thresholds(run) for run in runs]
            if whole and len(runs) == 1:
                return [(extents, whole)]
            with progress(paths, f"Reading {len(runs)} runs apart"):
                return [
                    (run, summarize([self._again(file, kept) for file in run], thresholds))
                    for run, thresholds in zip(runs, chosen, strict=True)
                ]

    def _thresholds(self, run: Sequence[Extent]) -> Thresholds:
        return self._baseline or self._choice.of_run(file.origin for file in run)

    def _settle_thresholds(self, run: Sequence[Extent]) -> Thresholds:
        chosen = self._thresholds(run)
        if self._compare:
            self._baseline = chosen
        for file in run:
            self.notes += [(file.name, note) for note in self._choice.notes(file.origin, chosen)]
        return chosen

    def _as_one_run(
        self, paths: Sequence[str], kept: Mapping[str, IO[bytes]]
    ) -> tuple[list[Extent], Summary | None]:
        extents, files = [], []
        for path in paths:
            of_file = self._of_file[path] = Remarks()
            nodes = read_nodes(path, self._options, of_file)
            for read in nodes.values():
                origin, frames = read(remarks := Remarks() if len(nodes) > 1 else of_file)
                extents.append(extent := Extent(path, origin))
                self._remarks[extent] = remarks
                if len(nodes) > 1:
                    self._nodes[extent] = read
                elif path in kept:
                    frames = _keep(frames, kept[path])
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
            for remarks in (self._of_file[file.name], self._remarks[file])
            for note in remarks.notes()
        )
        self.notes += dict.fromkeys(notes)
        return extents, whole

    def _again(self, file: Extent, kept: Mapping[str, IO[bytes]]) -> InputFile:
        if file in self._nodes:
            return InputFile(file.name, *self._nodes[file](Remarks()))
        if file.name in kept:
            return InputFile(file.name, file.origin, _replay(kept[file.name]))
        return InputFile(file.name, *read_log(file.name, self._options))

    def _note_guesses(self, runs: Sequence[Sequence[Extent]]) -> None:
        for first, *others in runs:
            if any(o.name != first.name for o in others) and not (first.has_clock or self._merge):
                note = "has no clock times, and is taken to have started with the other such logs"
                self.notes.append((first.name, f"{note}; if they are two runs, use --compare"))


def _keep(frames: Iterator[Frame], file: IO[bytes]) -> Iterator[Frame]:
    for frame in frames:
        pickle.dump(frame, file)
        yield frame


def _replay(file: IO[bytes]) -> Iterator[Frame]:
    """The file has no name, and holds only what `_keep` wrote."""
    file.seek(0)
    with suppress(EOFError):
        while True:
            yield pickle.load(file)

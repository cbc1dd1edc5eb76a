"""Makes one report for each run among the inputs, from its summary, its traces and its dumps."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from stat import S_ISREG

from gpumond.analysis.figures import traced_ranks
from gpumond.analysis.run.merge import summarize
from gpumond.analysis.run.reading import RunReader
from gpumond.analysis.run.summary import Summary
from gpumond.cli.files.inputs import Inputs
from gpumond.cli.files.progress import progress
from gpumond.cli.files.thresholds import ThresholdChoice
from gpumond.detect.thresholds import Thresholds
from gpumond.history.options import LogOptions
from gpumond.history.runs.grouping import split_traces
from gpumond.model.errors import UserError
from gpumond.traces.flight.load import is_a
from gpumond.views.report.document import Reported, document
from gpumond.views.report.schema import ReportJson


class Reader:
    def __init__(self, options: LogOptions, args: argparse.Namespace) -> None:
        self._launches, self._merge = args.launches, args.merge
        self._logs = RunReader(options, ThresholdChoice(args), args.merge, args.compare)
        self.notes = self._logs.notes

    def runs(self, inputs: Inputs) -> list[Reported]:
        """Among several runs, traces and dumps that belong to no recording come last, apart."""
        self.notes += inputs.notes
        runs = self._logs.read(list(inputs.logs), progress)
        if not runs or (len(runs) > 1 and (inputs.traces or inputs.dumps)):
            runs.append(([], summarize([], Thresholds())))
        reports = []
        for number, (files, summary) in enumerate(runs, 1):
            paths = list(dict.fromkeys(file.name for file in files))
            traces = [trace for path in paths for trace in inputs.logs[path]]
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
                if dumps:
                    from gpumond.views.report.flight import with_dumps

                    report = with_dumps(report, dumps)
            job = next((file.job for file in files if file.job), None)
            reports.append(Reported([*paths, *traces, *dumps], job, summary, report))
        return reports if inputs.logs or inputs.dumps else self._traces_apart(reports[0])

    def _traces_apart(self, whole: Reported) -> list[Reported]:
        groups = split_traces(traced_ranks(whole.report))
        paths = [path for group in groups for path in group]
        again = len(paths) == len(whole.files) and all(is_a(path, S_ISREG) for path in paths)
        if self._merge or len(groups) < 2 or not again:
            return [whole]
        groups.sort(key=lambda group: Path(group[0]).stat().st_mtime)
        with progress(paths, f"Reading {len(groups)} runs apart"):
            reports = [self._document(whole.summary, group) for group in groups]
        self.notes[:] = dict.fromkeys(self.notes)
        return [
            whole._replace(files=group, report=report)
            for group, report in zip(groups, reports, strict=True)
        ]

    def _document(self, summary: Summary, traces: Sequence[str]) -> ReportJson:
        if not traces:
            return document(summary)
        from gpumond.traces.formats import read_traces

        trace = read_traces(traces, launches=self._launches)
        self.notes += trace.notes
        return document(summary, trace)

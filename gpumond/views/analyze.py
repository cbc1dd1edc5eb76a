"""The JSON and the text of `gpumond analyze`."""

import time
from typing import TypedDict

from gpumond.analysis.run.totals import GpuTotals, Totals
from gpumond.history.options import Remarks
from gpumond.model.finding import State
from gpumond.model.readings import LIMIT, MEMORY_USED, POWER
from gpumond.model.shares import SplitJson, shares, split_json
from gpumond.model.snapshot import Origin
from gpumond.model.text import count, printable, size, span
from gpumond.wording.figures import SplitColumns, percent
from gpumond.wording.findings import FindingJson, finding_json
from gpumond.wording.terminal import conclusions, describe_finding, optional, table
from gpumond.wording.unchecked import sentence

_HEADER = "GPU", "Model", "Samples", "Util", "Power", "Peak", "Limit", "Memory"


class AnalyzedGpuJson(SplitJson):
    index: int
    uuid: str | None
    model: str | None
    samples: int  # how many readings the log has of it
    mean_utilization_ratio: float | None
    mean_power_watts: float | None
    peak_power_watts: float | None
    power_limit_watts: float | None
    peak_memory_bytes: float | None
    state_seconds: dict[State, float]  # each interval counts for one state, even if it is 6% busy
    rejected: dict[str, int]  # how many impossible values were dropped, by reading


class AnalysisJson(TypedDict):
    """What `gpumond analyze --json` prints."""

    schema_version: int  # 1
    node: str | None
    simulated: bool  # whether the readings come from the demo
    dated: bool  # false if the log has no date, so that only differences of time have meaning
    start: float | None
    end: float
    seconds: float  # the time that the readings cover
    gpus: list[AnalyzedGpuJson]
    findings: list[FindingJson]  # in the order in which they were raised
    unchecked: list[str]  # what could not be judged, and what to log next; empty if all was judged
    notes: list[str]  # what was assumed or skipped in reading the log


def document(origin: Origin, totals: Totals, remarks: Remarks) -> AnalysisJson:
    start, end, profiled = totals.start, totals.end, origin.command is not None
    return {
        "schema_version": 1,
        "node": origin.node,
        "simulated": origin.simulated,
        "dated": origin.dated,
        "start": start and start + remarks.clock_offset(start),
        "end": end and end + remarks.clock_offset(end),
        "seconds": round(max([gpu.split.total for gpu in totals.gpus], default=0), 3),
        "gpus": [_gpu(gpu) for gpu in sorted(totals.gpus, key=lambda gpu: gpu.card.index)],
        "findings": [
            finding_json(finding, origin.node, remarks.clock_offset(finding.raised), over=profiled)
            for finding in sorted(totals.findings, key=lambda finding: finding.raised)
        ],
        "unchecked": [*map(sentence, totals.unchecked), *remarks.unchecked()],
        "notes": remarks.notes(),
    }


def _gpu(gpu: GpuTotals) -> AnalyzedGpuJson:
    observed = gpu.split.observed
    return {
        "index": gpu.card.index,
        "uuid": gpu.card.uuid,
        "model": gpu.card.model,
        "samples": gpu.samples,
        "mean_utilization_ratio": round(gpu.split.busy / observed, 4) if observed else None,
        "mean_power_watts": gpu.mean_watts and round(gpu.mean_watts, 4),
        "peak_power_watts": gpu.peaks.get(POWER),
        "power_limit_watts": gpu.peaks.get(LIMIT),
        "peak_memory_bytes": gpu.peaks.get(MEMORY_USED),
        **split_json(gpu.split, gpu.unsplit),
        "state_seconds": {state: round(seconds, 3) for state, seconds in gpu.states.items()},
        "rejected": dict(gpu.rejected),
    }


def text(result: AnalysisJson, guessed_gpus: bool) -> str:
    def moment(seconds: float | None) -> str:
        if seconds is None:
            return "the end"
        if result["dated"]:
            return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
        minutes, second = divmod(round(seconds), 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{second:02}"

    gpus, start, columns = result["gpus"], result["start"], SplitColumns(result["gpus"])
    title = [
        "SIMULATED" * result["simulated"],
        result["node"],
        count(len(gpus), "GPU") + " (a guess)" * guessed_gpus,
        f"{span(result['seconds'])} from {moment(start)}" if start is not None else None,
    ]
    findings = [
        describe_finding(one, f"from {moment(one['start'])} to {moment(one['end'])}")
        for one in result["findings"]
    ]
    header, rows = (*_HEADER, *columns.header, "Dropped"), (_row(g, columns.states) for g in gpus)
    sections = [
        printable(", ".join(filter(None, title))),
        "\n".join([table(header, rows), *columns.notes]),
        *conclusions(findings, result["unchecked"]),
    ]
    return "\n\n".join(sections)


def _row(gpu: AnalyzedGpuJson, states: list[str]) -> list[object]:
    watts = gpu["mean_power_watts"], gpu["peak_power_watts"], gpu["power_limit_watts"]
    return [
        gpu["index"],
        gpu["model"],
        gpu["samples"],
        optional(percent, gpu["mean_utilization_ratio"]),
        *(optional("{:.0f} W".format, each) for each in watts),
        optional(size, gpu["peak_memory_bytes"]),
        *(optional(percent, shares(gpu).get(state)) for state in states),
        sum(gpu["rejected"].values()),
    ]

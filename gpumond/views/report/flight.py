"""Adds to a report what Flight Recorder dumps show."""

from collections.abc import Iterator, Sequence

from gpumond.analysis.flight import FlightResult, read_dumps
from gpumond.model.evidence import Recalled
from gpumond.model.finding import Finding
from gpumond.traces.flight.blame import Root
from gpumond.traces.flight.dump import Entry
from gpumond.views.report.schema import CollectiveJson, ReportJson
from gpumond.wording import flight as flight_text
from gpumond.wording.findings import FindingJson, finding_json
from gpumond.wording.ranks import ProcessJson

CALL_LEAD_SECONDS = 120  # a call may be made this long before the readings show a standstill


def with_dumps(report: ReportJson, paths: Sequence[str]) -> ReportJson:
    found = read_dumps(paths)
    run, world, _, causes = found
    doubts = [*flight_text.gaps(run, world), *flight_text.doubts(found.survey, causes)]
    verdict = report["verdict"]
    if causes:
        verdict = {"state": "problem", "text": flight_text.title(causes), "reasons": ()}
    elif not report["nodes"] and not report["advice"]:
        verdict = {"state": "unknown", "text": flight_text.nothing_missed(run), "reasons": ()}
    elif doubts and verdict["state"] == "fine":
        verdict = {"state": "unknown", "text": flight_text.IN_DOUBT, "reasons": ()}
    return {
        **(_with_hang(report, _finding(found)) if causes else report),
        "verdict": verdict,
        "unchecked": doubts + report["unchecked"],
        "flight_recorder": {
            "ranks": list(run.dumps),
            "ranks_without_dump": [rank for rank in world if rank not in run.dumps],
            "suspect_ranks": sorted(found.suspects()),
            "collectives": list(map(_collective, causes)),
        },
    }


def _with_hang(report: ReportJson, dumped: FindingJson) -> ReportJson:
    """If the readings show the same hang, their advice tells what the dumps add."""
    findings = [dumped, *report["findings"]]
    told = [one for one in findings if one["kind"] == "hang" and "advice_number" in one]
    if any(_is_at(report, one, dumped["start"]) for one in told):
        hang = report["advice"][0]  # a hang always ranks first
        hang["evidence"] += f" From Flight Recorder dumps: {dumped['evidence']}"
        if not any(one["cause"] for one in hang["processes"]):
            hang["action"] = dumped["advice"]
        for one in dumped, *told:
            one["advice"], one["advice_number"] = hang["action"], 1
    return {**report, "findings": findings}


def _is_at(report: ReportJson, hang: FindingJson, time: float) -> bool:
    """Dumps are written as a job ends, so without dates they are of a hang that ends the log."""
    if not report["dated"]:
        return hang["end"] is None
    return hang["start"] - CALL_LEAD_SECONDS <= time <= (hang["end"] or report["end"] or 0)


def _finding(found: FlightResult) -> FindingJson:
    causes, start = found.roots, found.start
    evidence = flight_text.evidence(causes, found.survey.stalls, found.run.dumps)
    worded = Recalled(evidence, flight_text.advice(causes))
    hang = Finding("hang", "critical", (), (), start, start, worded, causes[0].cause)
    result = finding_json(hang, None)
    result["source"], result["processes"] = "flight_recorder", list(_processes(found))
    return result


def _processes(found: FlightResult) -> Iterator[ProcessJson]:
    calls, suspects = found.calls(), found.suspects()
    for rank in sorted(calls.keys() | suspects):
        differs = suspects.get(rank) in ("mismatched", "deadlock")
        yield {
            "pid": None,
            "gpu": None,
            "rank": rank,
            "suspect": rank in suspects,
            "cause": "other_collective" if differs else None,
            "location": _location(calls.get(rank)),
        }


def _collective(root: Root) -> CollectiveJson:
    stall = root.stall
    return {
        "cause": root.cause,
        "operation": stall.entry.operation,
        "number": stall.entry.number,
        "group": stall.group.name,
        "group_description": stall.group.title,
        "location": _location(stall.entry),
        "waiting_ranks": sorted(stall.waiting),
        "missing_ranks": sorted(stall.missing),
        "suspect_ranks": sorted(root.suspects),
    }


def _location(entry: Entry | None) -> str | None:
    return f"{entry.call.file}:{entry.call.line}" if entry and entry.call else None

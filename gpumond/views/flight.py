"""Adds to a report what Flight Recorder dumps show."""

from collections.abc import Sequence

from gpumond.analysis.flight import DumpedRank, FlightResult, read_dumps
from gpumond.traces.flight.blame import Root
from gpumond.traces.flight.dump import Entry
from gpumond.views.schema import CollectiveJson, ReportJson
from gpumond.wording import flight as flight_text
from gpumond.wording.findings import FindingJson
from gpumond.wording.ranks import ProcessJson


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
    findings = [_finding(found)] if causes else []
    return {
        **report,
        "verdict": verdict,
        "findings": findings + report["findings"],
        "unchecked": doubts + report["unchecked"],
        "flight_recorder": {
            "ranks": list(run.dumps),
            "ranks_without_dump": [rank for rank in world if rank not in run.dumps],
            "suspect_ranks": sorted({rank for root in causes for rank in root.suspects}),
            "collectives": list(map(_collective, causes)),
        },
    }


def _finding(found: FlightResult) -> FindingJson:
    causes, start = found.roots, found.start
    return {
        "kind": "hang",
        "severity": "critical",
        "source": "flight_recorder",
        "cause": causes[0].cause,
        "node": None,
        "job_id": None,
        "gpus": [],
        "suspects": [],
        "gpu_uuids": [],
        "suspect_uuids": [],
        "processes": list(map(_process, found.ranks())),
        "start": start,
        "raised": start,
        "end": None,
        "waiting_ratio": None,
        "evidence": flight_text.evidence(causes, found.survey.stalls, found.run.dumps),
        "advice": flight_text.advice(causes),
    }


def _process(one: DumpedRank) -> ProcessJson:
    return {
        "pid": None,
        "gpu": None,
        "rank": one.rank,
        "suspect": one.suspect,
        "cause": one.cause,
        "location": _location(one.call),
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

"""Adds to a report what Flight Recorder dumps show."""

from collections.abc import Mapping, Sequence

from gpumond.detect.ranks.places import place_of
from gpumond.model.rank import HostCause
from gpumond.model.text import count
from gpumond.traces.flight.blame import Cause, Root, roots
from gpumond.traces.flight.dump import Dump, Entry
from gpumond.traces.flight.folder import read_run
from gpumond.traces.flight.groups import groups_of, world_of
from gpumond.traces.flight.stalls import Stall, survey
from gpumond.views.schema import CollectiveJson, ReportJson
from gpumond.wording import flight as flight_text
from gpumond.wording.findings import FindingJson
from gpumond.wording.ranks import ProcessJson

_HOST_CAUSES: dict[Cause, HostCause] = {
    "mismatched": "other_collective",
    "deadlock": "other_collective",
}


def with_dumps(report: ReportJson, paths: Sequence[str]) -> ReportJson:
    run = read_run(paths, lambda stack: place_of(stack).own)
    world = world_of(run.dumps)
    found = survey(run.dumps, groups_of(run.dumps))
    causes = roots(found.stalls)
    doubts = [*flight_text.gaps(run, world), *flight_text.doubts(found, causes)]
    verdict = report["verdict"]
    if causes:
        verdict = {"state": "problem", "text": flight_text.title(causes), "reasons": ()}
    elif not report["nodes"] and not report["advice"]:
        text = f"No missed collective is seen in the dumps of {count(len(run.dumps), 'rank')}"
        if not run.dumps:
            text = "No verdict: the dumps' names do not tell their ranks"
        verdict = {"state": "unknown", "text": text, "reasons": ()}
    elif doubts and verdict["state"] == "fine":
        text = "No verdict: the dumps leave questions open"
        verdict = {"state": "unknown", "text": text, "reasons": ()}
    findings = [_finding(causes, found.stalls, run.dumps)] if causes else []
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


def _finding(
    causes: Sequence[Root], stalls: Sequence[Stall], dumps: Mapping[int, Dump]
) -> FindingJson:
    start = min(entry.time for root in causes for entry in root.stall.waiting.values())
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
        "processes": _processes(causes, stalls, dumps),
        "start": start,
        "raised": start,
        "end": None,
        "waiting_ratio": None,
        "evidence": flight_text.evidence(causes, stalls, dumps),
        "advice": flight_text.advice(causes),
    }


def _processes(
    causes: Sequence[Root], stalls: Sequence[Stall], dumps: Mapping[int, Dump]
) -> list[ProcessJson]:
    """Each rank is placed at the call that it waits in, or else at the last one that it made."""
    entries = {rank: dump.last for rank, dump in dumps.items()}
    waits = [pair for stall in stalls for pair in stall.waiting.items()]
    entries.update(sorted(waits, key=lambda pair: -pair[1].order))
    blamed = {rank: root.cause for root in reversed(causes) for rank in root.suspects}
    return [
        {
            "pid": None,
            "gpu": None,
            "rank": rank,
            "suspect": rank in blamed,
            "cause": _HOST_CAUSES.get(blamed[rank]) if rank in blamed else None,
            "location": _location(entries.get(rank)),
        }
        for rank in sorted(entries.keys() | blamed)
    ]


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

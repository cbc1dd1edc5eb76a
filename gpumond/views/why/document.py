"""An answer as JSON, with nothing left out."""

from typing import TypedDict

from gpumond.analysis.why import Answer, Group
from gpumond.analysis.why_ranks import Process
from gpumond.model.rank import Refusal
from gpumond.wording.ranks import ProcessJson, location, process_json
from gpumond.wording.stack_time import TimeSharesJson, shares_json
from gpumond.wording.why import advice, unchecked, verdict, where

SCHEMA_VERSION = 1


class CallJson(TypedDict):
    function: str
    file: str
    line: int


class _StateJson(TypedDict):
    state: str  # `running`, `sleeping`, `polling`, `reading`, `stopped` or `gone`
    cpu_ratio: float | None  # of one CPU
    stack: list[CallJson] | None  # innermost first; null for an idle loader worker


class LoaderJson(_StateJson):
    pid: int
    location: str | None  # `FILE:LINE` in the user's own code


class SampledRankJson(ProcessJson, _StateJson):
    node: str | None
    program: str | None  # which one, if the job runs several that each number their ranks
    refusal: Refusal | None  # why there is no stack
    loaders: list[LoaderJson]


class RankGroupJson(TypedDict):
    """Ranks that are in one place, or whose loader workers are."""

    where: str
    location: str | None
    suspect: bool
    cause: str | None
    ranks: list[int]
    pids: list[int]
    nodes: list[str | None]


class WhyJson(TypedDict):
    """`gpumond why --json`"""

    schema_version: int
    job_id: str
    verdict: str
    advice: str | None  # the next step
    seconds: float  # for which the ranks were sampled
    nodes: list[str]  # that answered
    unanswered_nodes: list[str]
    processes: list[SampledRankJson]
    groups: list[RankGroupJson]  # the odd ones first
    loader_groups: list[RankGroupJson]
    time_shares: list[TimeSharesJson]
    nccl: list[str]  # with --ras, what NCCL says
    unchecked: list[str]  # what could not be judged


def document(answer: Answer) -> WhyJson:
    return {
        "schema_version": SCHEMA_VERSION,
        "job_id": answer.job_id,
        "verdict": verdict(answer),
        "advice": advice(answer),
        "seconds": round(answer.seconds, 1),
        "nodes": [samples.node for samples in answer.nodes],
        "unanswered_nodes": list(answer.unanswered),
        "processes": [_process(one) for one in answer.ranks],
        "groups": [_group(group) for group in answer.groups],
        "loader_groups": [_group(group) for group in answer.loader_groups],
        "time_shares": list(map(shares_json, answer.time_groups())),
        "nccl": answer.nccl,
        "unchecked": list(unchecked(answer)),
    }


def _process(one: Process) -> SampledRankJson:
    return {
        **process_json(one.diagnosis),
        "node": one.diagnosis.node,
        "program": one.program or None,
        **_state(one),
        "refusal": one.diagnosis.refusal,
        "loaders": [
            {"pid": task.pid, "location": _location(task), **_state(task)} for task in one.loaders
        ],
    }


def _state(task: Process) -> _StateJson:
    calls = () if task.idle else task.stack or ()  # an idle worker's says only that it is idle
    return {
        "state": task.state,
        "cpu_ratio": None if task.cpu_ratio is None else round(task.cpu_ratio, 2),
        "stack": [CallJson(function=c.function, file=c.file, line=c.line) for c in calls] or None,
    }


def _group(group: Group) -> RankGroupJson:
    first, ranks = group[0], dict.fromkeys(one.diagnosis for one in group)
    return {
        "where": where(first),
        "location": _location(first),
        "suspect": first.diagnosis.suspect and not first.idle,
        "cause": None if first.idle else first.diagnosis.cause,
        "ranks": [one.rank for one in ranks if one.rank is not None],
        "pids": [one.pid for one in group],
        "nodes": list(dict.fromkeys(one.node for one in ranks)),
    }


def _location(task: Process) -> str | None:
    return None if task.idle else location(task.place)

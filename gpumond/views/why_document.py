"""An answer as JSON, with nothing left out."""

from typing import TypedDict

from gpumond.analysis.why import Answer, RankGroup
from gpumond.analysis.why_ranks import ProcessState, RankResult
from gpumond.model.rank import Refusal
from gpumond.wording.ranks import ProcessJson, process_json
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
        "nccl": [line for samples in answer.nodes for line in samples.nccl],
        "unchecked": list(unchecked(answer)),
    }


def _process(one: RankResult) -> SampledRankJson:
    return {
        **process_json(one.diagnosis),
        "node": one.diagnosis.node,
        "program": one.program or None,
        **_state(one.main),
        "refusal": one.diagnosis.refusal,
        "loaders": [
            {"pid": task.pid, "location": _location(task), **_state(task)} for task in one.loaders
        ],
    }


def _state(task: ProcessState) -> _StateJson:
    calls = () if task.idle else task.stack or ()  # an idle worker's says only that it is idle
    return {
        "state": task.state,
        "cpu_ratio": None if task.cpu_ratio is None else round(task.cpu_ratio, 2),
        "stack": [CallJson(function=c.function, file=c.file, line=c.line) for c in calls] or None,
    }


def _group(group: RankGroup) -> RankGroupJson:
    found, idle = [one.diagnosis for one in group.members], group.tasks[0].idle
    return {
        "where": where(group),
        "location": _location(group.tasks[0]),
        "suspect": group.odd and not idle,
        "cause": None if idle else found[0].cause,
        "ranks": [one.rank for one in found if one.rank is not None],
        "pids": [task.pid for task in group.tasks],
        "nodes": list(dict.fromkeys(one.node for one in found)),
    }


def _location(task: ProcessState) -> str | None:
    own = task.place.own if task.place and not task.idle else None
    return f"{own.file}:{own.line}" if own else None

"""An answer as JSON, with nothing left out."""

from gpumond.analysis.why import Answer, Group
from gpumond.model.snapshot import Json
from gpumond.stacks.seen import Seen, Task
from gpumond.wording.ranks import process_json

SCHEMA_VERSION = 1


def document(answer: Answer, job_id: str | None = None) -> Json:
    return {
        "schema_version": SCHEMA_VERSION,
        "job_id": job_id,
        "verdict": answer.verdict,
        "advice": answer.advice or None,
        "seconds": round(answer.seconds, 1),
        "nodes": [look.node for look in answer.looks],
        "unanswered_nodes": list(answer.unanswered),
        "processes": [_process(one) for one in answer.ranks],
        "groups": [_group(group) for group in answer.groups],
        "loader_groups": [_group(group) for group in answer.loader_groups],
        "nccl": [line for look in answer.looks for line in look.nccl],
        "unchecked": list(answer.unchecked),
    }


def _process(one: Seen) -> Json:
    return {
        **process_json(one.diagnosis),
        "node": one.diagnosis.node,
        "program": one.program or None,
        **_doing(one.main),
        "refusal": one.diagnosis.refusal,
        "loaders": [
            {"pid": task.pid, "location": _location(task), **_doing(task)} for task in one.loaders
        ],
    }


def _doing(task: Task) -> Json:
    return {
        "state": task.state,
        "cpu_ratio": None if task.cpu_ratio is None else round(task.cpu_ratio, 2),
        # An idle worker's stack is long, and says no more than that.
        "stack": [call._asdict() for call in task.stack] if task.stack and not task.idle else None,
    }


def _group(group: Group) -> Json:
    found, idle = [one.diagnosis for one in group.members], group.tasks[0].idle
    return {
        "where": group.where,
        "location": _location(group.tasks[0]),
        "suspect": group.odd and not idle,
        "cause": None if idle else found[0].cause,
        "ranks": [one.rank for one in found if one.rank is not None],
        "pids": [task.pid for task in group.tasks],
        "nodes": list(dict.fromkeys(one.node for one in found)),
    }


def _location(task: Task) -> str | None:
    own = task.place.own if task.place and not task.idle else None
    return f"{own.file}:{own.line}" if own else None

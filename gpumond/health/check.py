"""`gpumond check`: reads the node's status, lists its problems, and drains it if asked to."""

import time
from collections.abc import Container

from gpumond.daemon.config import Config
from gpumond.health.node_status import read_status
from gpumond.health.problems import Context, Level, Problem, problems
from gpumond.jobs.scheduler import local_scheduler, own_job
from gpumond.model.snapshot import Json
from gpumond.model.text import count, gpu_names, printable
from gpumond.wording.symptoms import blamed, gravest_first

READ_SECONDS, TOTAL_SECONDS = 7.0, 9.0  # so that the command ends within 10 s
MAX_SHOWN = 3


def check(
    config: Config, expected_gpus: int, may_drain: bool, also_drain: Container[str]
) -> tuple[list[Problem], str | None]:
    """The problems, worst first and at least one, and a remark on the check or the drain."""
    start = time.monotonic()
    status, via, why_not, unread_state, stuck_gpus = read_status(config, READ_SECONDS)
    if not status:
        return [Problem(Level.UNKNOWN, why_not)], None
    in_job = own_job(config.jobs) is not None
    context = Context(
        time.time(), via == "daemon", in_job, expected_gpus, also_drain, unread_state, stuck_gpus
    )
    healthy = Problem(Level.OK, f"no fault on {count(len(status['gpus']), 'GPU')}")
    if training := [gpu["index"] for gpu in status["gpus"] if gpu["links_training"]]:
        text = f"{healthy.text} so far, but the links of {gpu_names(training)} are still training"
        healthy = Problem(Level.OK, text)
    found = problems(status, context) or [healthy]
    if may_drain and (reasons := [p.drain_reason for p in found if p.drain_reason]):
        scheduler, reason = local_scheduler(config.jobs), printable("; ".join(reasons))
        seconds_left = max(2.0, start + TOTAL_SECONDS - time.monotonic())
        return found, scheduler.drain(f"gpumond: {reason}", seconds_left)
    if status["source"] == "demo":
        return found, "simulated"
    if via == "driver" and status["nvml"]["up"]:
        return found, "no daemon, so XIDs and what needs history are not covered"
    return found, _xid_remark(status["gpus"])


def _xid_remark(gpus: list[Json]) -> str | None:
    if without := [gpu["index"] for gpu in gpus if gpu["xids_supported"] is False]:
        return f"{gpu_names(without)} cannot report XIDs"
    if gaps := [gpu["index"] for gpu in gpus if gpu["xid_gap_seconds"] is not None]:
        return f"XIDs of {gpu_names(gaps)} may have been missed a short while ago"
    return None


def status_line(found: list[Problem], remark: str | None) -> str:
    """The one line of a Nagios plugin."""
    texts = _by_gpu(found)
    texts[MAX_SHOWN:] = [f"and {len(texts) - MAX_SHOWN} more"] * (len(texts) > MAX_SHOWN)
    line = f"{found[0].level.name}: {'; '.join(texts)}" + (f" ({remark})" if remark else "")
    return printable(line).replace("|", "/")  # to Nagios, a bar starts the performance data


def _by_gpu(found: list[Problem]) -> list[str]:
    """A text for each GPU's symptoms and for each other problem, in the order of `found`."""
    groups: dict[object, list[Problem]] = {}
    for place, problem in enumerate(found):
        gpus = problem.finding and blamed(problem.finding)
        groups.setdefault(gpus or place, []).append(problem)
    texts = []
    for group in groups.values():
        text = ", and ".join(problem.text for problem in group)
        if findings := gravest_first(problem.finding for problem in group if problem.finding):
            text += f". Next: {findings[0]['advice'].rstrip('.')}"
        texts.append(text)
    return texts

"""`gpumond check`: reads the node's status, lists its problems, and drains it if asked to."""

import time
from collections.abc import Container, Iterator, Sequence
from functools import partial

from gpumond.daemon.config import Config
from gpumond.export.status_schema import StatusJson
from gpumond.health.draining import PREFIX, gravity, supersedes
from gpumond.health.node_status import read_status
from gpumond.health.problems import Context, Level, Problem, problems
from gpumond.host.procfs import Procfs
from gpumond.jobs.scheduler import local_scheduler, own_job
from gpumond.model.grouping import grouped
from gpumond.model.text import count, gpu_names, printable
from gpumond.wording.findings import blamed, gravest_first

READ_SECONDS, TOTAL_SECONDS = 7.0, 9.0  # so that the command ends within 10 s
MAX_SHOWN = 3
_TOPICS = {
    "held_memory": "held memory",
    "port_counters": "the counters of some ports",
}


def check(
    config: Config,
    may_drain: bool,
    also_drain: Container[str],
    dry_run: bool = False,
    mistakes: Sequence[str] = (),
) -> tuple[list[Problem], str | None]:
    """The problems, worst first and at least one, and a remark on the check or the drain.

    The `mistakes` in the settings are reported, and keep no fault from draining.
    """
    start = time.monotonic()
    found, remark = _look(config, also_drain, dry_run)
    fault, reason = why_drain(found)
    if reason and dry_run:
        found, remark = [Problem(Level.CRITICAL, reason, reason, fault)], None
    elif reason and may_drain:
        seconds_left = max(2.0, start + TOTAL_SECONDS - time.monotonic())
        scheduler = local_scheduler(config.jobs)
        remark = scheduler.drain(PREFIX + reason, seconds_left, partial(supersedes, fault))
    elif dry_run and found[0].level == Level.CRITICAL:  # neither fit nor to be drained
        found[0] = found[0]._replace(level=Level.UNKNOWN)
    if mistakes:
        text = f"wrong settings: {'; '.join(mistakes)}"
        found.insert(found[0].level == Level.CRITICAL, Problem(Level.UNKNOWN, text))
    return found, remark


def why_drain(found: list[Problem]) -> tuple[str, str]:
    """The gravest fault's name, and a reason that begins with it. Both are empty if none drains."""
    ordered = sorted(found, key=lambda one: -gravity(one.fault))
    reasons = filter(None, (one.drain_reason for one in ordered))
    return ordered[0].fault if ordered else "", printable("; ".join(reasons))


def context_of(status: StatusJson, config: Config, also_drain: Container[str]) -> Context:
    """For a status that the daemon gave."""
    return Context(
        now=time.time(),
        from_daemon=True,
        in_job=own_job(config.jobs) is not None,
        expected_gpus=config.expect.gpus or status.get("expected_gpus", 0),
        also_drain=also_drain,
        booted=(Procfs(config.slurm.procfs).uptime() or 0) >= config.detect.boot_grace,
    )


def still_training(status: StatusJson) -> str:
    """The links and ports that are coming up, and so may yet show a fault. Empty if none are."""
    gpus = [gpu["index"] for gpu in status["gpus"] if gpu["links_training"]]
    links = [f"the links of {gpu_names(gpus)}"] if gpus else []
    ports = (
        ["some network ports"] if "ports_training" in status.get("unchecked_reasons", []) else []
    )
    return " and ".join(links + ports)


def _look(
    config: Config, also_drain: Container[str], dry_run: bool
) -> tuple[list[Problem], str | None]:
    status, via, why_not, unread_state, stuck_gpus = read_status(config, READ_SECONDS)
    if not status:
        return [Problem(Level.UNKNOWN, why_not)], None
    context = context_of(status, config, also_drain)._replace(
        from_daemon=via == "daemon", unread_state=unread_state, stuck_gpus=stuck_gpus
    )
    healthy = Problem(Level.OK, f"no fault on {count(len(status['gpus']), 'GPU')}")
    if training := still_training(status):
        text = f"{healthy.text} so far, but {training} are still training"
        healthy = Problem(Level.UNKNOWN if dry_run else Level.OK, text)  # NHC resumes on OK
    found = problems(status, context) or [healthy]
    if status["source"] == "demo":
        return found, "simulated"
    return found, "; ".join(_not_judged(status, via)) or None


def _not_judged(status: StatusJson, via: str) -> Iterator[str]:
    """What an all-clear does not cover. A healthy node may have any of these."""
    gpus = status["gpus"]
    if via == "driver" and status["nvml"]["up"]:
        yield "no daemon, so XIDs and what needs history are not covered"
    elif without := [gpu["index"] for gpu in gpus if gpu["xids_supported"] is False]:
        yield f"{gpu_names(without)} cannot report XIDs"
    elif gaps := [gpu["index"] for gpu in gpus if gpu["xid_gap_seconds"] is not None]:
        yield f"XIDs of {gpu_names(gaps)} may have been missed a short while ago"
    reasons = status.get("unchecked_reasons", [])  # an older daemon does not say
    if topics := [topic for reason, topic in _TOPICS.items() if reason in reasons]:
        yield f"could not judge {' or '.join(topics)}: see `gpumond status`"


def status_line(found: list[Problem], remark: str | None) -> str:
    """The one line of a Nagios plugin."""
    texts = _by_gpu(found)
    texts[MAX_SHOWN:] = [f"and {len(texts) - MAX_SHOWN} more"] * (len(texts) > MAX_SHOWN)
    line = f"{found[0].level.name}: {'; '.join(texts)}" + (f" ({remark})" if remark else "")
    return printable(line).replace("|", "/")  # to Nagios, a bar starts the performance data


def _by_gpu(found: list[Problem]) -> list[str]:
    """A text for each GPU's symptoms and for each other problem, in the order of `found`."""
    keys = ((one.finding and blamed(one.finding)) or place for place, one in enumerate(found))
    texts = []
    for group in grouped(zip(keys, found, strict=True)).values():
        text = ", and ".join(problem.text for problem in group)
        if findings := gravest_first(problem.finding for problem in group if problem.finding):
            text += f". Next: {findings[0]['advice'].rstrip('.')}"
        texts.append(text)
    return texts

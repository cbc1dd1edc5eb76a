"""Judges a node's health from its status, and says what would justify draining it."""

from collections.abc import Container, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from gpumond.export.status_schema import StatusJson
from gpumond.health.draining import UNANSWERING_SECONDS, drains, fault_name, gravity
from gpumond.model.finding import Unchecked
from gpumond.model.text import gpu_names, span
from gpumond.wording.findings import FindingJson
from gpumond.wording.unchecked import sentence

STALE_SECONDS = 60.0
NODE_KINDS = (
    *("gpu_fault", "nvlink_degraded", "network_fault"),
    *("throttled", "sensor_fault", "stray_process"),
)
NODE_CHECKS = *NODE_KINDS, "xid", "fabric", "ecc_rate", "pcie_link", "at_rest"


class Level(IntEnum):
    """The exit codes of a Nagios plugin."""

    OK = 0
    WARNING = 1
    CRITICAL = 2
    UNKNOWN = 3


class Problem(NamedTuple):
    level: Level
    text: str
    drain_reason: str | None = None
    fault: str = ""  # the name of what drains the node
    finding: FindingJson | None = None


class Context(NamedTuple):
    now: float
    from_daemon: bool
    in_job: bool = False
    expected_gpus: int = 0
    also_drain: Container[str] = ()
    unread_state: Sequence[str] = ()
    stuck_gpus: Sequence[int] = ()
    booted: bool = False  # the boot's grace is over


def problems(status: StatusJson, context: Context) -> list[Problem]:
    """The worst comes first, and gives the exit code."""
    if status["paused_until"] is not None:
        left = span(max(0, status["paused_until"] - context.now))
        return [Problem(Level.UNKNOWN, f"the daemon is paused for another {left}")]
    if (age := context.now - status["time"]) > STALE_SECONDS:
        return [Problem(Level.UNKNOWN, f"the daemon's last look was {span(age)} ago")]
    if not status["nvml"]["up"]:
        return [_of_driver(status, context)]
    found = [*_of_findings(status, context), *_of_gpus(status, context)]
    for text in context.unread_state:
        found.append(Problem(Level.UNKNOWN, f"saved XIDs and lost GPUs are not known: {text}"))
    if status.get("state_lost"):  # a daemon of 0.2 does not say
        found.append(Problem(Level.WARNING, sentence(Unchecked("state_lost")).rstrip(".")))
    if failing := [name for name in status["failing_checks"] if name in NODE_CHECKS]:
        found.append(Problem(Level.UNKNOWN, f"gpumond's own check failed: {', '.join(failing)}"))
    order = Level.CRITICAL, Level.UNKNOWN, Level.WARNING
    found.sort(key=lambda one: (order.index(one.level), -gravity(one.fault)))
    if status["source"] != "nvml" or context.in_job or (found and found[0].level == Level.UNKNOWN):
        return [problem._replace(drain_reason=None, fault="") for problem in found]
    return found


def _of_driver(status: StatusJson, context: Context) -> Problem:
    driver = status["nvml"]
    text = driver["problem"] or "the driver has not answered"
    # A busy driver can be silent for a while. A daemon of 0.2 does not say what is wrong.
    lasted = status["time"] - (driver.get("fault_since") or status["time"])
    is_broken = driver.get("fault") == "error" or lasted >= UNANSWERING_SECONDS
    if is_broken and context.expected_gpus and context.booted and not context.in_job:
        return Problem(Level.CRITICAL, text, f"NVIDIA driver: {text}", "driver")
    if context.stuck_gpus:
        text = f"no answer from {gpu_names(context.stuck_gpus)}, though the driver answers"
        return Problem(Level.CRITICAL, f"{text}; other GPUs may be stuck too")
    return Problem(Level.UNKNOWN, text)


def _of_findings(status: StatusJson, context: Context) -> Iterator[Problem]:
    for finding in status["findings"]:
        if finding["kind"] not in NODE_KINDS or finding["severity"] == "info":
            continue
        kind, gpus = finding["kind"], finding["suspects"] or finding["gpus"]
        whom = "" if kind == "network_fault" else f"{gpu_names(gpus)} "
        text = f"{whom}{finding['cause'] if kind == 'gpu_fault' else kind}: {finding['evidence']}"
        level = Level.CRITICAL if finding["severity"] == "critical" else Level.WARNING
        reason, fault = None, ""
        if drains(finding, status, context.also_drain, context.expected_gpus > 0):
            fault = fault_name(finding)
            reason = f"{whom}{fault}: {finding['evidence']}"
        yield Problem(level, text.rstrip("."), reason, fault, finding)


def _of_gpus(status: StatusJson, context: Context) -> Iterator[Problem]:
    gpus = status["gpus"]
    if len(gpus) < context.expected_gpus:
        text = f"{len(gpus)} of {context.expected_gpus} GPUs found"
        if context.in_job:
            yield Problem(Level.UNKNOWN, f"{text}, but a job sees only its own")
        else:
            yield Problem(Level.CRITICAL, f"GPU missing: {text}", f"GPU missing: {text}", "missing")
    elif not gpus:
        yield Problem(Level.UNKNOWN, "no GPU found")
    if denied := [gpu["index"] for gpu in gpus if gpu["fault"] == "denied"]:
        yield Problem(Level.UNKNOWN, f"no permission to read {gpu_names(denied)}")
    capable = (gpu for gpu in gpus if gpu["up"] and gpu["xids_supported"])
    if unwatched := [gpu["index"] for gpu in capable if not gpu["xids_watched"]]:
        yield Problem(Level.WARNING, f"XIDs of {gpu_names(unwatched)} are not watched")
    critical = [finding for finding in status["findings"] if finding["severity"] == "critical"]
    reported = {i for one in critical if one["kind"] == "gpu_fault" for i in one["gpus"]}
    if silent := [g for g in gpus if not g["up"] and g["index"] not in {*denied, *reported}]:
        # A daemon that has only just started has not polled yet.
        polled = not context.from_daemon or any(gpu["fault"] for gpu in silent)
        text = f"no answer from {gpu_names(gpu['index'] for gpu in silent)}"
        yield Problem(Level.CRITICAL if polled else Level.UNKNOWN, text)

"""A node's status for a terminal, from its JSON."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpumond.export.status_schema import LiveGpuJson, StatusJson
from gpumond.model.gpu import Values
from gpumond.model.shares import STATES
from gpumond.model.text import printable, size, span
from gpumond.wording.figures import SplitColumns, percent
from gpumond.wording.findings import by_gpu
from gpumond.wording.terminal import conclusions, describe_symptoms, optional, table

SIMULATED = "SIMULATED DATA (--demo)"
SHORTEST_SPLIT = 1.0  # seconds; a single poll gives no time split


def overview(status: StatusJson) -> str:
    gpus, version = status["gpus"], status["nvml"]["driver_version"]
    about = SIMULATED if status["source"] == "demo" else version and f"driver {version}"
    findings = [
        describe_symptoms(group, lambda one: f"for {span(status['time'] - one['start'])}")
        for group in by_gpu(status["findings"])
    ]
    findings += [
        describe_symptoms(group, lambda _: "before the pause")
        for group in by_gpu(status["faults_before_pause"])
    ]
    header = "GPU", "Model", "State", "Util", "Mem act", "Power", "Memory", "Temp", "Job"
    users = {job["job_id"]: job["user"] for job in status["jobs"]}
    sections = [
        printable(", ".join(filter(None, [status["node"], about]))),
        table(header, [row for gpu in gpus for row in _rows(gpu, users)]) if gpus else "No GPUs.",
        _splits(gpus),
        _processes(gpus),
        *(conclusions(findings, status["unchecked"]) if gpus or status["unchecked"] else ()),
    ]
    return "\n\n".join(filter(None, sections))


def facts(status: StatusJson) -> str:
    """Lines such as `gpu 0 power_watts 312.5`."""
    lines = [f"node {status['node']}", f"source {status['source']}", *_flat("nvml", status["nvml"])]
    for gpu in status["gpus"]:
        own = {k: v for k, v in gpu.items() if k not in ("index", "readings", "links", "unchecked")}
        lines += _flat(f"gpu {gpu['index']}", {**own, **gpu["readings"]})
    for job in status["jobs"]:
        own = {k: v for k, v in job.items() if k not in ("job_id", "findings", "unchecked")}
        lines += _flat(f"job {job['job_id']}", own)
    for finding in status["findings"]:
        lines += _flat(f"finding {finding['kind']}", {**finding, "kind": None})
    lines += [f"unchecked {text}" for text in status["unchecked"]]
    return "\n".join(map(printable, lines))


def _splits(gpus: list[LiveGpuJson]) -> str | None:
    """The time split, where there is enough of it to mean something, and the pace."""
    figures: list[dict[str, Any]] = [{**gpu["readings"], **gpu["recent"]} for gpu in gpus]
    columns = SplitColumns(figures)
    rows = [
        (gpu["index"], span(seconds), *columns.cells(row))
        for gpu, row in zip(gpus, figures, strict=True)
        if (seconds := sum(row[f"{state}_seconds"] or 0 for state in STATES)) >= SHORTEST_SPLIT
    ]
    header = "GPU", "Last", *columns.header
    return "\n".join([table(header, rows), *columns.notes]) if rows else None


def _processes(gpus: list[LiveGpuJson]) -> str | None:
    rows = [
        (g["index"], p["pid"], p["user"], p["job_id"], optional(size, p["memory_bytes"]), p["name"])
        for g in gpus
        for p in g["processes"] or ()
    ]
    return table(("GPU", "PID", "User", "Job", "Memory", "Process"), rows) if rows else None


def _flat(prefix: str, value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _flat(f"{prefix} {name}", inner)
    elif isinstance(value, list | tuple):
        if value and isinstance(value[0], Mapping):
            for position, inner in enumerate(value):
                yield from _flat(f"{prefix} {position}", inner)
        elif value:
            yield f"{prefix} {','.join(map(str, value))}"
    elif isinstance(value, bool):
        yield f"{prefix} {str(value).lower()}"
    elif value not in (None, ""):
        yield f"{prefix} {value:.15g}" if isinstance(value, float) else f"{prefix} {value}"


def _rows(gpu: LiveGpuJson, users: Mapping[str, str]) -> Iterator[tuple[object, ...]]:
    def jobs(ids: list[str]) -> str:
        return ", ".join(f"{id} ({users[id]})" if users.get(id) else id for id in ids)

    readings = gpu["readings"]
    only_busy = gpu["state"] == "working" and gpu["recent"].get("unsplit_seconds")
    yield (
        gpu["index"],
        gpu["model"],
        gpu["fault"] or ("busy" if only_busy else gpu["state"]),
        optional(percent, readings.get("utilization_ratio")),
        optional(percent, readings.get("memory_activity_ratio")),
        _out_of(readings.get("power_watts"), readings.get("power_limit_watts"), "{:.0f}", 1, "W"),
        _memory(readings),
        optional("{:.0f} C".format, readings.get("temperature_celsius")),
        jobs(gpu["job_ids"]) or ("free" if gpu["free"] else None),
    )
    for instance in gpu["mig"]:
        yield (
            f"{gpu['index']}.{instance['gpu_instance']}",
            f"MIG {instance['profile'] or ''}",
            "",
            optional(percent, instance["readings"].get("graphics_activity_ratio")),
            "",
            "",
            _memory(instance["readings"]),
            "",
            jobs(instance["job_ids"]) or None,
        )


def _memory(readings: Values) -> str | None:
    used, total = readings.get("memory_used_bytes"), readings.get("memory_total_bytes")
    return _out_of(used, total, "{:.1f}", 2**30, "GiB")


def _out_of(part: float | None, whole: float | None, form: str, per: int, unit: str) -> str | None:
    if part is None:
        return None
    return "/".join(form.format(n / per) for n in (part, whole) if n is not None) + f" {unit}"

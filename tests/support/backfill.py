"""Made-up history of many nodes and jobs, in a real Prometheus and a real VictoriaMetrics.

    nodes = [Node(f"gpu{n:02}") for n in range(4)]
    straggler = Finding("straggler", [(nodes[1], 2)], cause="more_work")
    job = Job("4242", now - 3600, now - 600, nodes, findings=[straggler])
    series = list(history(nodes, [job], now - 7200, now))
    with prometheus(folder, series) as url: ...

A series is (name, labels, times, values), so a test can add, drop or double some before it loads
them. No staleness markers are written: ask with *_over_time, which never sees them.
"""

import contextlib
import json
import shutil
import subprocess
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpumond.model.finding import HELD_UP
from gpumond.model.job import LINGER_SECONDS
from gpumond.model.split import TimeSplit
from tests.support.daemon import free_port, wait_for
from tests.support.prometheus import fetch, running

WATTS = TimeSplit(working=600, waiting=150, idle=70)
USUAL = TimeSplit(working=0.7, waiting=0.2, idle=0.1)
GIB = 2**30


class Series(NamedTuple):
    name: str
    labels: dict
    times: list
    values: list


@dataclass(eq=False)
class Node:
    """For a card that moves, list the node twice, each `down` while the other is up."""

    name: str
    gpus: int = 8
    cluster: str = "main"
    down: tuple = ()  # (start, end) of each time with no scrapes
    uuids: dict = field(default_factory=dict)  # by index, where not the default
    source: str = "nvml"
    split: TimeSplit | None = None  # in place of its jobs'
    gauges: dict = field(default_factory=dict)  # by name, each GPU's value or a function of time

    @property
    def labels(self):
        return {"job": "gpumond", "instance": f"{self.name}:9466", "cluster": self.cluster}

    def uuid(self, index):
        return self.uuids.get(index, f"GPU-{self.cluster}-{self.name}-{index}")

    def serial(self, index):
        return f"SN{self.uuid(index)[3:]}"

    def gpu_labels(self, index):
        return self.labels | {"gpu": str(index), "uuid": self.uuid(index)}


@dataclass
class Finding:
    """Only a node with a suspect reports it. With no suspects, those in `on` do, or else all."""

    kind: str
    suspects: list = ()  # (node, index)
    severity: str = "warning"
    start: float | None = None  # the job's by default
    end: float | None = None
    cause: str = ""
    host_cause: str = ""
    rank: str = ""
    xid: str = ""
    on: list = ()


@dataclass
class Job:
    """One run. A requeue or a reused id is another Job with the same id."""

    id: str
    start: float
    end: float  # past the history's end if it still runs
    nodes: list
    user: str = "ada"
    account: str = "physics"
    gpus: tuple | None = None  # the indices on each node; all by default
    split: TimeSplit = USUAL  # shares of each GPU's time
    findings: list = ()
    resets: tuple = ()  # when the daemons lost their state, and counted from 0 again
    alias: str = ""  # as users type it: 4_0
    partition: str = "gpu"
    flops: float | None = None  # of each GPU, if it reports that
    mig: float = 0  # the share of each GPU, if it holds MIG instances

    def indices(self, node):
        return range(node.gpus) if self.gpus is None else self.gpus


def history(nodes, jobs, start, end, interval=60, only=lambda name: True):
    """What scrapes every `interval` seconds would give, of the names that `only` takes."""
    on_node = {node: [] for node in nodes}
    for job in sorted(jobs, key=lambda job: job.start):
        for node in job.nodes:
            on_node[node].append(replace(job, split=node.split or job.split))
    for number, (node, own) in enumerate(on_node.items()):
        scrapes = range(int(start) + number % interval, int(end) + 1, interval)
        times = [t for t in scrapes if not any(a <= t < b for a, b in node.down)]
        found = {}
        for name, labels, since, until, value in _exported(node, own, start):
            if only(name) and (
                when := times[bisect_left(times, since) : bisect_left(times, until)]
            ):
                labels = {key: text for key, text in labels.items() if text}
                samples = found.setdefault((name, tuple(labels.items())), {})
                samples.update(zip(when, map(value, when), strict=True))  # a later run replaces
        for (name, labels), samples in found.items():
            when = sorted(samples)
            yield Series(name, dict(labels), when, [samples[t] for t in when])


def _always(value):
    return lambda _: value


def _exported(node, jobs, boot):
    """Each series' name, labels, first and last time, and its value as a function of time."""
    ever = 0, float("inf")
    about = {"node": node.name, "source": node.source, "version": "0.2", "driver_version": "580.0"}
    yield "up", node.labels, *ever, _always(1)
    yield "gpumond_info", node.labels | about, *ever, _always(1)
    for index in range(node.gpus):
        gpu = node.gpu_labels(index)
        card = {"model": "Made-up H100", "minor": str(index), "pci_bus_id": f"0:{index:02}:00.0"}
        yield "gpumond_gpu_info", gpu | card, *ever, _always(1)
        yield "gpumond_gpu_up", gpu, *ever, _always(1)
        yield "gpumond_gpu_serial_info", gpu | {"serial": node.serial(index)}, *ever, _always(1)
        yield "gpumond_gpu_power_limit_watts", gpu, *ever, _always(700)
        yield "gpumond_gpu_memory_total_bytes", gpu, *ever, _always(80 * GIB)
        yield from _readings(gpu, [job for job in jobs if index in job.indices(node)], boot)
        for name, value in node.gauges.items():
            yield f"gpumond_gpu_{name}", gpu, *ever, value if callable(value) else _always(value)
    for job in jobs:
        yield from _accounts(node, job)
        for finding in job.findings:
            yield from _findings(node, job, finding)


def _readings(gpu, jobs, since):
    """A GPU is idle between its jobs. Of jobs that overlap on it, the earlier sets its readings."""
    spans, total = [], TimeSplit()
    for job in jobs:
        if job.end > since:
            start = max(job.start, since)
            spans += [(since, start, TimeSplit(idle=1)), (start, job.end, job.split)]
            since = job.end
    for start, end, split in [*spans, (since, 2**40, TimeSplit(idle=1))]:
        for state, before, share in zip(split._fields, total, split, strict=True):
            counter = _counter(start, before, share)
            yield "gpumond_gpu_time_seconds_total", gpu | {"state": state}, start, end, counter
        energy = _counter(start, _watts(total), _watts(split))
        yield "gpumond_gpu_energy_joules_total", gpu, start, end, energy
        yield "gpumond_gpu_utilization_ratio", gpu, start, end, _always(round(split.busy, 3))
        yield "gpumond_gpu_power_watts", gpu, start, end, _always(round(_watts(split), 3))
        yield "gpumond_gpu_waiting_ratio", gpu, start, end, _always(split.waiting)
        yield "gpumond_gpu_memory_used_bytes", gpu, start, end, _always(40 * GIB * bool(split.busy))
        total = total.plus(split, end - start)


def _counter(start, before, rate):
    return lambda t: round(before + (t - start) * rate, 3)


def _watts(split):
    return sum(share * watts for share, watts in zip(split, WATTS, strict=True))


def _accounts(node, job):
    about = {"job_id": job.id, "user": job.user, "account": job.account}
    labels, gpus = node.labels | about, len(job.indices(node)) * (job.mig or 1)
    shown = job.start, job.end + LINGER_SECONDS
    for index in job.indices(node):
        held = node.gpu_labels(index) | about | {"partition": job.partition}
        held["mig_uuid"] = f"MIG-{index}" if job.mig else ""
        yield "gpumond_gpu_job_info", held, job.start, job.end, _always(1)
        if job.flops is not None:
            gpu = node.gpu_labels(index)
            yield "gpumond_gpu_flops_ratio", gpu, job.start, job.end, _always(job.flops)

    run = node.labels | {"job_id": job.id}
    yield (
        "gpumond_job_start_timestamp_seconds",
        run | {"alias": job.alias},
        *shown,
        _always(job.start),
    )
    yield "gpumond_job_end_timestamp_seconds", run, job.end, shown[1], _always(job.end)

    def counter(rate):
        def value(t):
            t = min(t, job.end)
            return round((t - max([job.start, *(r for r in job.resets if r <= t)])) * rate, 3)

        return value

    rates = {"gpu_allocated_seconds": gpus, "cpu_seconds": 4 * gpus}
    rates["gpu_unknown_seconds"] = gpus * job.split.unknown
    if job.split.observed:
        for state in "working", "waiting", "idle":
            if getattr(job.split, state) or state == "idle" or not job.mig:
                rates[f"gpu_{state}_seconds"] = gpus * getattr(job.split, state)
        rates["energy_joules"] = gpus * _watts(job.split)
    for name, rate in rates.items():
        yield f"gpumond_job_{name}_total", labels, *shown, counter(rate)
    yield "gpumond_job_peak_memory_bytes", labels, *shown, _always(40 * GIB)
    yield "gpumond_job_cpus", labels, *shown, _always(8 * gpus)
    yield "gpumond_job_host_memory_used_bytes", labels, job.start, job.end, _always(100 * GIB)
    yield "gpumond_job_host_memory_peak_bytes", labels, *shown, _always(100 * GIB)
    yield "gpumond_job_host_memory_limit_bytes", labels, *shown, _always(500 * GIB)


def _findings(node, job, finding):
    suspects = [index for where, index in finding.suspects if where is node]
    if (finding.suspects and not suspects) or (finding.on and node not in finding.on):
        return
    start, end = finding.start or job.start, finding.end or job.end
    gone = min(end + 2 * LINGER_SECONDS, job.end + LINGER_SECONDS)
    about = {"kind": finding.kind, "job_id": job.id, "severity": finding.severity}
    for index in job.indices(node):
        role = "suspect" if index in suspects else "affected"
        labels = node.gpu_labels(index) | about | {"role": role}
        yield "gpumond_finding", labels, start, end, _always(1)
        labels = labels | {"cause": finding.cause, "xid": finding.xid}
        if index in suspects:
            labels |= {"host_cause": finding.host_cause, "rank": finding.rank}
        yield "gpumond_finding_start_timestamp_seconds", labels, start, gone, _always(start)
        yield "gpumond_finding_end_timestamp_seconds", labels, end, gone, _always(end)
        if finding.kind in HELD_UP:
            yield "gpumond_finding_waiting_ratio", labels, start, gone, _always(job.split.waiting)


@contextlib.contextmanager
def prometheus(folder, series, *flags):
    """Yields the URL."""
    folder.mkdir(exist_ok=True)
    text, data, config = folder / "history.om", folder / "tsdb", folder / "empty.yml"
    with text.open("w") as file:
        for name, labels, times, values in series:
            pairs = ",".join(f'{key}="{_escaped(value)}"' for key, value in labels.items())
            head = f"{name}{{{pairs}}}"
            file.write("".join([f"{head} {v} {t}\n" for t, v in zip(times, values, strict=True)]))
        file.write("# EOF\n")
    # promtool reads the whole file again for each block, so the blocks are made long.
    command = "promtool tsdb create-blocks-from --max-block-duration=2000h -q openmetrics"
    subprocess.run([*command.split(), text, data], check=True)
    text.unlink()
    config.write_text("{}")
    own = f"--config.file={config}", f"--storage.tsdb.path={data}"
    with running(
        "prometheus", folder, *own, "--storage.tsdb.retention.time=10y", *flags
    ) as address:
        yield f"http://{address}"


def _escaped(value):
    return value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")


@contextlib.contextmanager
def victoria_metrics(folder, series, *flags):
    """Yields the URL."""
    assert shutil.which("victoria-metrics"), "these tests need victoria-metrics on PATH"
    folder.mkdir(exist_ok=True)
    address = f"127.0.0.1:{free_port()}"
    url, log = f"http://{address}", folder / "victoria-metrics.log"
    own = f"-httpListenAddr={address}", f"-storageDataPath={folder}/vm", "-retentionPeriod=10y"

    def is_ready():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            return fetch(f"{url}/health")

    def lines():
        for name, labels, times, values in series:
            one = {"metric": {"__name__": name, **labels}, "values": values}
            yield json.dumps(one | {"timestamps": [int(t * 1000) for t in times]}).encode() + b"\n"

    command = ["victoria-metrics", *own, *flags]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            wait_for(is_ready, 120)
            fetch(f"{url}/api/v1/import", lines())
            fetch(f"{url}/internal/force_flush")
            yield url
        finally:
            process.kill()

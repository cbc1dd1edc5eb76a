"""What Prometheus holds of one run, by node. It relies on no function that servers differ in."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

from gpumond.history.prometheus.client import Client, Point, Sample, Series
from gpumond.history.prometheus.counters import JOB_COUNTERS, TIMES, completed, unmeasured_under_mig
from gpumond.history.prometheus.job_runs import JobRun, counted
from gpumond.history.prometheus.promql import Labels, any_of, number, window
from gpumond.model import readings as r
from gpumond.model.errors import UserError
from gpumond.model.gpu import Card
from gpumond.model.grouping import grouped
from gpumond.model.workload import is_workload

STEPS, COUNTER_STEPS = 120, 400  # a reset loses one step of a counter at most
LEAST_STEP = 2
LOOKBACK_SECONDS = 60  # for the readings of a job that only one scrape saw
BREAK_SECONDS = 150  # longer than the longest usual scrape interval
WAITING, UNSPLIT, ENERGY = "waiting_ratio", "unsplit", "energy_joules_total"
ACTIVE = "node:gpumond_active:info"  # has a sample for each time that the rules ran
COUNTERS = JOB_COUNTERS | {"cpu": "gpumond_job_cpu_seconds_total"}
PEAKS = "peak_memory_bytes", "cpus", "host_memory_peak_bytes", "host_memory_limit_bytes"
STAMPS = "start_timestamp_seconds", "end_timestamp_seconds"
YEAR_SECONDS = 365 * 86400
CURVES = r.UTILIZATION, r.POWER, WAITING, UNSPLIT
MEANS = (
    r.LIMIT, r.MEMORY_ACTIVITY, "memory_total_bytes", "sm_activity_ratio",
    "tensor_activity_ratio", "dram_activity_ratio", "pcie_transmit_bytes_per_second",
    "pcie_receive_bytes_per_second", r.FLOPS,
)  # fmt: skip


@dataclass
class GpuHistory:
    card: Card
    curves: dict[str, dict[float, float]] = field(default_factory=dict)  # by the end of each step
    means: dict[str, float] = field(default_factory=dict)
    peak_memory: float | None = None


@dataclass
class NodeHistory:
    name: str
    simulated: bool = False
    gpus: dict[str, GpuHistory] = field(default_factory=dict)  # by the label `gpu`
    figures: dict[str, float] = field(default_factory=dict)  # by the names in COUNTERS and PEAKS
    absent: list[str] = field(default_factory=list)  # those of TIMES that Prometheus lacks
    mig: bool = False  # the job holds MIG instances
    unmeasured: frozenset[str] = frozenset()  # states that its GPUs cannot show
    scrapes: list[float] = field(default_factory=list)  # the steps in which it held the GPUs
    start: float = 0
    served_until: float = 0  # its counters, which stay for a while after the job's end
    events: dict[str, list[Series]] = field(default_factory=lambda: defaultdict(list))


ByInstance = dict[str, NodeHistory]


class JobHistory(NamedTuple):
    run: JobRun
    nodes: list[NodeHistory]
    step: float
    compared: bool  # the recording rules ran
    impossible: bool = False  # values such as NaN were left out


def read_run(client: Client, run: JobRun) -> JobHistory:
    step, there = max((run.last - run.after) // STEPS + 1, LEAST_STEP), run.on_nodes()
    about = {name: name + there for name in ("gpumond_info", "gpumond_gpu_info", ACTIVE)}
    since = min(run.after, run.last - LOOKBACK_SECONDS)
    infos, cards, rules = client.folds("count", about, since, run.last).values()
    held = client.fold("count", f"gpumond_gpu_job_info{run.own}", run.after, run.last)
    nodes = _nodes(held, infos, cards)
    _read_gpus(client, run, nodes, step, held)
    _read_peaks(client, run, nodes)
    _read_counters(client, run, nodes)
    _read_events(client, run, nodes, step)
    return JobHistory(run, _distinct(nodes), step, bool(rules), client.impossible)


def _distinct(nodes: ByInstance) -> list[NodeHistory]:
    by_name = {node.name: node for node in nodes.values()}
    return sorted(by_name.values(), key=lambda node: (len(node.name), node.name))


def _nodes(held: list[Sample], infos: list[Sample], cards: list[Sample]) -> ByInstance:
    """Targets that show the same GPU are one node, scraped twice."""
    about = {labels["instance"]: labels for labels, _ in infos}
    models = {labels.get("uuid"): labels.get("model") for labels, _ in cards}
    nodes: ByInstance = {}
    by_uuid: dict[str | None, NodeHistory] = {}
    for labels, _ in sorted(held, key=lambda sample: sample.labels["instance"]):
        instance, uuid, index = labels["instance"], labels.get("uuid"), labels["gpu"]
        if number(index) is None:
            raise UserError(
                f"the label `gpu` of {instance[:80]} is {index[:40]!r}, and not a GPU's index: "
                "see that no relabeling rule changes or drops it"
            )
        node = nodes.get(instance) or (by_uuid.get(uuid) if uuid else None)
        if not node:
            known = about.get(instance, Labels())
            name = known["exported_node"] or known["node"] or instance
            taken = any(name == other.name for other in nodes.values())
            node = NodeHistory(instance if taken else name, known["source"] == "demo")
        nodes[instance] = by_uuid[uuid] = node
        node.mig = "mig_uuid" in labels
        node.gpus.setdefault(index, GpuHistory(Card(int(index), uuid, models.get(uuid))))
    return nodes


def _read_gpus(
    client: Client, run: JobRun, nodes: ByInstance, step: float, held: list[Sample]
) -> None:
    def gpu_of(labels: Labels) -> GpuHistory:
        node, nowhere = nodes.get(labels["instance"]), GpuHistory(Card(0))
        return node.gpus.get(labels["gpu"], nowhere) if node else nowhere

    def is_possible(name: str, value: float) -> bool:
        client.impossible |= not (possible := r.is_possible(name, value))
        return possible

    def select(name: str) -> str:
        return f"gpumond_gpu_{name}{run.on_nodes()}"

    # A GPU has a series for each target that it has had, such as each of the daemon's pods.
    series_of, times = itemgetter("instance", "pod", "gpu"), (run.after, run.last)
    scrapes = {series_of(labels): count for labels, count in held}
    for name, means in client.folds("avg", {name: select(name) for name in MEANS}, *times).items():
        possible = ((id(gpu_of(of)), (of, v)) for of, v in means if is_possible(name, v))
        for each in grouped(possible).values():
            weighted = [(value, scrapes.get(series_of(of), 1)) for of, value in each]
            mean = sum(value * n for value, n in weighted) / sum(n for _, n in weighted)
            gpu_of(each[0][0]).means[name] = mean
    for labels, value in client.fold("max", select(r.MEMORY_USED), *times):
        if is_possible(r.MEMORY_USED, value):
            gpu_of(labels).peak_memory = max(value, gpu_of(labels).peak_memory or 0)
    curves = {name: f"avg_over_time({select(name)}{window(step)})" for name in CURVES}
    # A median, since an estimate of the step time is now and then a multiple of the true one.
    curves[r.STEP] = f"quantile_over_time(0.5, {select(r.STEP)}{window(step)})"
    curves[ENERGY] = f"last_over_time({select(ENERGY)}{window(step)})"
    for name, found in client.ranges(curves, *times, step).items():
        for labels, points in found:
            # A mean of ones may be rounded to a little more than 1.
            kept = (point for point in points if is_possible(name, round(point[1], 6)))
            gpu_of(labels).curves.setdefault(name, {}).update(kept)


def _read_counters(client: Client, run: JobRun, nodes: ByInstance) -> None:
    """A job's counters start at zero, so their values include what no scrape saw."""
    step = (run.before - run.after) // COUNTER_STEPS + 1
    queries = {
        key: f"max by (instance) (max_over_time({name}{run.own}{window(step)}))"
        for key, name in (COUNTERS | {"held": "gpumond_gpu_job_info"}).items()
    }
    # No window may reach back into an earlier run, whose counters are higher.
    found = client.ranges(queries, run.after + step - 1, run.before, step)
    for node in _distinct(nodes):
        points = {}
        for key, each in found.items():
            own = [s.points for s in each if nodes.get(s.labels["instance"]) is node]
            points[key] = _spliced(own)
        node.scrapes = [time for time, _ in points.pop("held")] or [run.last]
        if node.mig:
            node.unmeasured = unmeasured_under_mig([name for name in TIMES if points[name]])
        node.absent = [name for name in TIMES if not points[name] and name not in node.unmeasured]
        points = _completed(points)
        allocated, gpus = points.get("allocated", []), len(node.gpus)
        # After a reset, the counter holds no more than the time since the scrape before.
        # A smaller fall comes from a second scraper.
        resets = [
            time
            for (earlier, before), (time, value) in pairwise(allocated)
            if value < before and value <= max(gpus * (time - earlier + step), before / 2)
        ]
        node.figures |= {key: counted(each, resets) for key, each in points.items() if each}
        node.start, node.served_until = node.scrapes[0], (allocated or [(0, 0)])[-1][0]
        if early := [t - value / gpus for t, value in allocated if t <= node.scrapes[-1]]:
            node.start = min(node.start, *early)
        node.start = min(node.start, node.figures.get("start_timestamp_seconds", node.start))


def _spliced(targets: list[list[Point]]) -> list[Point]:
    """The fullest of a node's targets, and the others for the times before and after it."""
    whole: list[Point] = []
    for points in sorted(targets, key=len, reverse=True):
        outside = [p for p in points if not (whole and whole[0][0] <= p[0] <= whole[-1][0])]
        whole = sorted(whole + outside)
    return whole


def _completed(counters: dict[str, list[Point]]) -> dict[str, list[Point]]:
    moments: dict[float, dict[str, float]] = defaultdict(dict)
    for name, points in counters.items():
        for time, value in points:
            moments[time][name] = value
    whole = ((time, completed(moments[time])) for time in sorted(moments))
    return grouped((name, (time, n)) for time, values in whole for name, n in values.items())


def _read_peaks(client: Client, run: JobRun, nodes: ByInstance) -> None:
    peaks = {name: f"gpumond_job_{name}{run.own}" for name in (*PEAKS, *STAMPS)}
    for name, samples in client.folds("max", peaks, run.after, run.before).items():
        for labels, value in samples:
            # A node's clock may be wrong, and a job may have begun long before its first scrape.
            if name in STAMPS and not run.after - YEAR_SECONDS < value < run.before + YEAR_SECONDS:
                client.impossible = True
            elif node := nodes.get(labels["instance"]):
                node.figures[name] = max(value, node.figures.get(name, value))


def _read_events(client: Client, run: JobRun, nodes: ByInstance, step: float) -> None:
    concerning = run.on_nodes(f"job_id=~{any_of(['', run.job_id])}")
    events = {
        "start": f"gpumond_finding_start_timestamp_seconds{concerning}",
        "end": f"gpumond_finding_end_timestamp_seconds{concerning}",
        "ratio": f"gpumond_finding_waiting_ratio{concerning}",
        "ports": f"gpumond_job_port_downs{run.own}",
        "pods": f"gpumond_gpu_pod_info{run.own}",
        "waited_for": f"job_gpu:gpumond_waited_for:ratio{run.own}",
    }
    if not is_workload(run.job_id):
        del events["pods"]
    latest = {key: f"last_over_time({name}{window(step)})" for key, name in events.items()}
    # A verdict of the rules counts for a step only if it held in half of that step.
    holdup = (
        f"2 * count_over_time(job_gpu:gpumond_holdup:info{run.own}{window(step)}) "
        ">= on (instance) group_left () "
        f"max by (instance) (count_over_time({ACTIVE}{run.on_nodes()}{window(step)}))"
    )
    answers = client.ranges(latest | {"holdup": holdup}, run.after, run.before, step)
    for key, found in answers.items():
        for series in found:
            node = nodes.get(series.labels["instance"])
            if node and (key == "ports" or series.labels["gpu"] in node.gpus):
                node.events[key].append(series)

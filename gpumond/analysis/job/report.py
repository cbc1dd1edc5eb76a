"""The report on a job's run, from what Prometheus holds of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import median

from gpumond.analysis.advice.checks import UNSPLIT_SHARE
from gpumond.analysis.job.energy import node_joules, whole_sum
from gpumond.analysis.job.findings import BREAK_SECONDS, Raised, host_sentence, raised
from gpumond.analysis.job.gpus import gpu_summaries, is_from_first_release
from gpumond.analysis.job.holdups import holdups
from gpumond.analysis.job.waiting import shared_waits, unexplained, waiting_action
from gpumond.analysis.run.findings import BRIEF_SECONDS, UNREAD_SHARE, Holdup, apart_from_hangs
from gpumond.analysis.run.names import GpuRef, name_gpus, name_nodes
from gpumond.analysis.run.summary import MAX_FINDINGS, Summary
from gpumond.detect.constants import BUSY, LAPSE_SECONDS
from gpumond.detect.thresholds import Thresholds
from gpumond.history.prometheus.counters import metric, unaccounted
from gpumond.history.prometheus.job_history import JobHistory, NodeHistory
from gpumond.model.evidence import Recalled
from gpumond.model.finding import Finding, Unchecked
from gpumond.model.readings import CLOCK, POWER, UTILIZATION
from gpumond.model.snapshot import Json, Origin
from gpumond.model.split import TimeSplit
from gpumond.model.text import span
from gpumond.views.document import document
from gpumond.views.schema import ReportJson
from gpumond.wording.advice import HOLDUP_CAUSES
from gpumond.wording.prometheus import IMPOSSIBLE_VALUES
from gpumond.wording.ranks import process_json, remedy


def job_report(
    history: JobHistory, limits: Thresholds, warnings: Sequence[str], now: float
) -> tuple[Summary, ReportJson]:
    nodes, step = history.nodes, history.step
    start = min(node.start for node in nodes)
    end = max(node.figures.get("end_timestamp_seconds", node.scrapes[-1]) for node in nodes)
    found = [(node.name, one) for node in nodes for one in raised(node, step, start, end)]
    hung = [one.finding for _, one in found if one.finding.kind == "hang"]
    findings: list[tuple[str | None, Finding]] = [
        (node, kept) for node, one in found if (kept := apart_from_hangs(one.finding, hung, end))
    ]
    waits, wide, hangs = holdups(history, findings, end, limits.waiting_share)
    known = *waits, *wide, *hangs
    findings = [
        (node, part)
        for node, one in findings
        for part in (unexplained(one, known, step, end) if one.kind == "waiting" else [one])
    ]
    findings += [pair for one in wide for pair in _across_nodes(one, history.run.job_id, end)]
    findings.sort(key=lambda pair: pair[1].start - (pair[1].end or end))
    summary = Summary(
        tuple(Origin(node.name, simulated=node.simulated) for node in nodes),
        start,
        end,
        tuple(gpu for n in nodes for gpu in gpu_summaries(n, step, _seconds(n, step, end))),
        findings=tuple(sorted(findings[:MAX_FINDINGS], key=lambda pair: pair[1].start)),
        findings_left_out=len(findings[MAX_FINDINGS:]),
        holdups=(*waits, *wide),
        hangs=tuple(hangs),
        waits=shared_waits(findings, end),
        # Without the clock: nodes are compared only if some wait, so a slow card may go unseen.
        readings={
            GpuRef(n.name, g.card): g.means.keys() - {CLOCK} for n in nodes for g in n.gpus.values()
        },
    )
    summary = summary._replace(
        unchecked=tuple(_unsplit(summary)),
        unseen=tuple(_unseen(history, summary, limits, warnings)),
    )
    report = document(summary)
    rows = defaultdict(list)
    for gpu in summary.gpus:
        rows[gpu.ref.node].append(gpu.total.joules)
    report["total"]["energy_joules"] = whole_sum([node_joules(n, rows[n.name]) for n in nodes])
    _add_ranks(report, found)
    for advice in report["advice"]:
        if advice["kind"] == "outside_wait":  # its usual words are about files
            advice["action"] = waiting_action(any(one.cause == "turns" for one in summary.waits))
    return summary, {**report, "job": _job(history, end, now)}


def _is_missing(node: NodeHistory, step: float, end: float) -> bool:
    return max(node.scrapes[-1], node.served_until) < end - max(BREAK_SECONDS, 2 * step)


def _seconds(node: NodeHistory, step: float, end: float) -> float:
    """0 where the node's counters cover its whole time, give or take a scrape."""
    ended = node.figures.get("end_timestamp_seconds", node.scrapes[-1])
    seconds = (end if _is_missing(node, step, end) else ended) - node.start
    allocated = node.figures.get("allocated")
    if allocated is None:
        return max(seconds, step)
    return seconds if seconds - allocated / len(node.gpus) > max(LAPSE_SECONDS, step / 2) else 0


def _across_nodes(one: Holdup, job_id: str, end: float) -> Iterator[tuple[str | None, Finding]]:
    because, action = HOLDUP_CAUSES.get(one.cause, HOLDUP_CAUSES[None])
    evidence = (
        f"{name_gpus(one.waiters, True)} waited about {one.waiting_ratio:.0%} of the time for "
        f"{name_gpus(one.suspects, True)}{because}."
    )
    for node in dict.fromkeys(ref.node for ref in one.suspects):
        yield node, Finding(
            "power_util_mismatch" if one.cause in ("host_stall", "pauses") else "straggler",
            "info" if one.cause == "pauses" else "warning",
            tuple(ref.card for ref in one.refs if ref.node == node),
            tuple(ref.card for ref in one.suspects if ref.node == node),
            one.start, one.start, Recalled(evidence, action), one.cause, job_id,
            round(one.waiting_ratio, 3), one.end if one.end < end else None,
        )  # fmt: skip


def _add_ranks(report: ReportJson, found: Sequence[tuple[str, Raised]]) -> None:
    """Prometheus has a suspect's rank and its cause on the host, and no pid or line."""
    for node, (finding, host) in found:
        if not host or not host.gpu:
            continue
        process = process_json(host)
        process["pid"] = None
        for one in report["findings"]:
            if (one["node"], one["kind"], one["start"]) == (node, finding.kind, finding.start):
                one["processes"] = [process]
        ref = {"node": node, "index": host.gpu.index, "uuid": host.gpu.uuid}
        for advice in report["advice"]:
            kind = {"hang": "hang", "waiting": "outside_wait"}.get(finding.kind, "slow_rank")
            if advice["kind"] == kind and ref in advice["gpus"] and not advice["processes"]:
                advice["processes"] = [{**process, "node": node}]
                advice["evidence"] = f"{advice['evidence']} {host_sentence(host)}".strip()
                advice["action"] = remedy(host, is_over=True) or advice["action"]


def _unseen(
    history: JobHistory, summary: Summary, limits: Thresholds, warnings: Sequence[str]
) -> Iterator[str]:
    nodes, step, end = history.nodes, history.step, summary.end or 0

    def on(names: list[str], text: str) -> list[str]:
        return [f"On {name_nodes(names)}: {text}"] if names else []

    yield from (f"The server's answer may be partial ({w}): ask again later." for w in warnings)
    if history.impossible:
        yield IMPOSSIBLE_VALUES
    lacking = defaultdict(list)
    for node in nodes:
        if note := _lacking_counters(node):
            lacking[note].append(node.name)
    for note, names in lacking.items():
        yield from on(names, note)
    yield from on(
        missing := [node.name for node in nodes if _is_missing(node, step, end)],
        "the scrapes stopped before the job's end, so the rest of the time is unknown: see whether "
        "the node or its daemon went down.",
    )
    uncounted = [node.name for node in nodes if "allocated" not in node.figures]
    unknown = [
        gpu
        for gpu in summary.gpus
        if gpu.ref.node not in (*missing, *uncounted, *chain(*lacking.values()))
        and gpu.total.split.unknown > max(BRIEF_SECONDS, UNREAD_SHARE / 10 * gpu.total.seconds)
    ]
    yield from on(
        list(dict.fromkeys(str(gpu.ref.node) for gpu in unknown)),
        f"up to {span(max((gpu.total.split.unknown for gpu in unknown), default=0))} of a GPU's "
        "time is unknown: look for a daemon that was stopped or paused, or a suspended job.",
    )
    yield from on(
        [
            node.name
            for node in nodes
            if node.name not in uncounted and _unscraped(node, step) > max(BREAK_SECONDS, 2 * step)
        ],
        "part of the run was never scraped. The totals include what the node counted then, but "
        "the charts do not, and findings of that time may be missing.",
    )
    yield from on(
        uncounted,
        "the job's counters are missing, so its totals are estimated from readings, time with no "
        "scrape is unknown, and it has no CPU or memory: take `accounting` out of metrics.drop.",
    )
    yield from on(
        [n.name for n in nodes if not any(gpu.curves.get(UTILIZATION) for gpu in n.gpus.values())],
        "Prometheus has no utilization, as under MIG, so work cannot be told from waiting.",
    )
    watts = [
        g.total.mean(POWER) or 0 for g in summary.gpus if (g.total.mean(UTILIZATION) or 0) >= BUSY
    ]
    uneven = watts and min(watts) < (1 - limits.peer_spread) * max(watts)
    if len(nodes) > 1 and uneven and not (history.compared or summary.holdups or summary.hangs):
        yield (
            "Busy GPUs of the job differ in power, which may be waiting that no node can see: "
            "load gpumond's recording rules, which compare the nodes."
        )


def _lacking_counters(node: NodeHistory) -> str | None:
    figures = node.figures
    if "allocated" not in figures or is_from_first_release(figures):
        return None
    names = ", ".join(map(metric, node.absent)) or "some samples of the job's counters"
    split = TimeSplit(*(figures.get(state, 0) for state in TimeSplit._fields))
    if rest := unaccounted(figures["allocated"], split):
        result = f"{span(rest)} of GPU time is unknown"
    elif len(node.absent) == 1:
        result = "it was computed from the job's other counters"
    else:
        return None
    return f"Prometheus lacks {names}, so {result}: look for a relabeling rule that drops it."


def _unsplit(summary: Summary) -> Iterator[tuple[str | None, Unchecked]]:
    cards = defaultdict(list)
    for gpu in summary.gpus:
        if gpu.steady.unsplit > UNSPLIT_SHARE * gpu.steady.busy:
            cards[gpu.ref.node].append(gpu.ref.card)
    return ((node, Unchecked("unsplit", tuple(each))) for node, each in cards.items())


def _unscraped(node: NodeHistory, step: float) -> float:
    """The longest time with no scrape, beyond the usual interval."""
    gaps = [b - a for a, b in zip([node.start, *node.scrapes], node.scrapes, strict=False)]
    return max(gaps) - (median(gaps[1:]) if gaps[1:] else 0)


def _job(history: JobHistory, end: float, now: float) -> Json:
    run, nodes = history.run, history.nodes

    def known(name: str) -> list[float]:
        return [node.figures[name] for node in nodes if name in node.figures]

    over = known("end_timestamp_seconds") or any(n.served_until > n.scrapes[-1] + 1 for n in nodes)
    silent = now - end > max(BREAK_SECONDS, history.step)
    return {
        "job_id": run.job_id,
        "cluster": run.cluster or None,
        "user": run.user or None,
        "account": run.account or None,
        "state": "ended" if over else "no longer seen" if silent else "running when last scraped",
        "cpu_seconds": round(sum(known("cpu")), 3) if known("cpu") else None,
        "cpus": round(sum(known("cpus"))) or None,
        "host_memory_peak_bytes": max(known("host_memory_peak_bytes"), default=None),
        "host_memory_limit_bytes": max(known("host_memory_limit_bytes"), default=None),
    }

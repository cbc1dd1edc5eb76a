"""A report as the JSON of `gpumond report --json`. The text and the page are views of it."""

from collections.abc import Iterator, Sequence
from typing import Any

from gpumond import __version__
from gpumond.analysis.advice.advisor import Advice, advise
from gpumond.analysis.advice.headline import headline
from gpumond.analysis.run import pace
from gpumond.analysis.run.gpu_summary import GpuSummary
from gpumond.analysis.run.names import GpuRef, name_nodes
from gpumond.analysis.run.stats import NVLINK_IN, NVLINK_OUT, PCIE_IN, PCIE_OUT, GpuStats, combined
from gpumond.analysis.run.summary import Summary
from gpumond.model.readings import FLOPS, POWER, STEP, UTILIZATION
from gpumond.traces.kernels import TraceSummary
from gpumond.views.trace_document import trace_fields
from gpumond.wording.findings import reported
from gpumond.wording.next_steps import owner_step
from gpumond.wording.ranks import process_json
from gpumond.wording.unchecked import sentence

Json = dict[str, Any]


def document(summary: Summary, trace: TraceSummary | None = None) -> Json:
    advice, gpus = advise(summary, trace), summary.gpus
    phases = dict.fromkeys(phase for gpu in gpus for phase in gpu.phases)
    marked = any(phase is not None for phase in phases)
    profiled = any(origin.command for origin in summary.origins)
    suspects = _suspects(summary, advice)
    return {
        "schema_version": 1,
        "version": __version__,
        "simulated": any(origin.simulated for origin in summary.origins),
        "nodes": [origin.node for origin in summary.origins],
        "commands": list(dict.fromkeys(filter(None, (o.command for o in summary.origins)))),
        "dated": all(origin.dated for origin in summary.origins),
        "start": summary.start,
        "end": summary.end,
        "verdict": headline(summary, advice, trace)._asdict(),
        "advice": list(map(_advice, advice)),
        "findings": [
            reported(finding, node, profiled, advise=owner_step)
            for node, finding in summary.findings
        ],
        "findings_left_out": summary.findings_left_out,
        "unchecked": [*_unchecked(summary), *summary.unseen],
        "pace_changes": list(_pace_changes(gpus)),
        "total": _sum([gpu.total for gpu in gpus]),
        "phases": [
            {"name": phase} | _sum([g.phases[phase].total for g in gpus if phase in g.phases])
            for phase in phases
            if marked
        ],
        "gpus": [_gpu(gpu, marked) | {"suspect": gpu.ref in suspects} for gpu in gpus],
        **trace_fields(trace),
    }


def _suspects(summary: Summary, advice: Sequence[Advice]) -> set[GpuRef]:
    """The GPUs that others waited for. Pauses for checkpoints count only if they get advice."""
    waits = (each for each in (*summary.holdups, *summary.hangs) if each.cause != "pauses")
    advised = {ref for each in advice if each.kind == "slow_rank" for ref in each.gpus}
    return advised.union(*(each.suspects for each in waits))


def _unchecked(summary: Summary) -> list[str]:
    """A sentence that applies to several nodes is given once."""
    nodes: dict[str, list[str]] = {}
    for node, unchecked in summary.unchecked:
        named = [node] if node and len(summary.origins) > 1 else []
        nodes.setdefault(sentence(unchecked), []).extend(named)
    return [f"On {name_nodes(each)}: {text}" if each else text for text, each in nodes.items()]


def _advice(advice: Advice) -> Json:
    return advice._asdict() | {
        "gpus": [_ref(ref) for ref in advice.gpus],
        "processes": [{**process_json(one), "node": one.node} for one in advice.processes],
    }


def _pace_changes(gpus: Sequence[GpuSummary]) -> Iterator[Json]:
    jobs: dict[str | None, dict[GpuRef, list[pace.Change]]] = {}
    for gpu in gpus:
        jobs.setdefault(gpu.job, {})[gpu.ref] = gpu.pace.changes()
    for shared in pace.largest(pace.shared_changes(jobs.values())):
        changed = set(shared.gpus)
        yield {
            "time": shared.change.time,
            "before_seconds": shared.change.before,
            "after_seconds": shared.change.after,
            "gpus": [_ref(gpu.ref) for gpu in gpus if gpu.ref in changed],
        }


def _ref(ref: GpuRef) -> Json:
    return {"node": ref.node, "index": ref.card.index, "uuid": ref.card.uuid}


def _gpu(gpu: GpuSummary, marked: bool) -> Json:
    phases = [{"name": name} | _figures(work.total) for name, work in gpu.phases.items()]
    return (
        _ref(gpu.ref)
        | {"model": gpu.ref.card.model, "memory_total_bytes": gpu.memory_total}
        | _figures(gpu.total)
        | {"phases": phases if marked else []}
    )


def _sum(gpus: Sequence[GpuStats]) -> Json:
    """GPUs that run at different paces have no step time in common."""
    figures = _figures(combined(gpus))
    if figures[STEP] and not pace.agree((stats.step for stats in gpus), figures[STEP]):
        figures[STEP] = None
    return figures


def _figures(stats: GpuStats) -> Json:
    unsplit = min(stats.unsplit, stats.split.working)  # other nodes may have shown that it waited
    return {
        "seconds": round(stats.seconds, 3),
        **stats.split.as_json(),
        "unsplit_seconds": round(unsplit, 3) if stats.split.observed else None,
        STEP: stats.step,
        FLOPS: stats.mean(FLOPS),
        "utilization_ratio": stats.mean(UTILIZATION),
        "power_watts": stats.mean(POWER),
        "energy_joules": stats.joules,
        "peak_memory_bytes": stats.peak_memory,
        "nvlink_transmit_bytes": stats.total(NVLINK_OUT),
        "nvlink_receive_bytes": stats.total(NVLINK_IN),
        "pcie_transmit_bytes": stats.total(PCIE_OUT),
        "pcie_receive_bytes": stats.total(PCIE_IN),
    }

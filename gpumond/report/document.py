"""A report as the JSON of `gpumond report --json`. The text and the page are views of it."""

from typing import Any

from gpumond import __version__
from gpumond.model.readings import POWER, UTILIZATION
from gpumond.report.advice import Advice, advise
from gpumond.report.findings import reported
from gpumond.report.gpu_summary import GpuSummary
from gpumond.report.headline import headline
from gpumond.report.names import GpuRef, name_nodes
from gpumond.report.stats import NVLINK_IN, NVLINK_OUT, PCIE_IN, PCIE_OUT, GpuStats, combined
from gpumond.report.summary import Summary
from gpumond.report.trace_document import trace_fields
from gpumond.traces.kernels import TraceSummary
from gpumond.wording.ranks import process_json
from gpumond.wording.unchecked import sentence

Json = dict[str, Any]


def document(summary: Summary, trace: TraceSummary | None = None) -> Json:
    advice, gpus = advise(summary, trace), summary.gpus
    phases = dict.fromkeys(phase for gpu in gpus for phase in gpu.phases)
    marked = any(phase is not None for phase in phases)
    profiled = any(origin.command for origin in summary.origins)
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
        "findings": [reported(finding, node, profiled) for node, finding in summary.findings],
        "findings_left_out": summary.findings_left_out,
        "unchecked": [*_unchecked(summary), *summary.unseen],
        "total": _figures(combined(gpu.total for gpu in gpus)),
        "phases": [
            {"name": phase}
            | _figures(combined(g.phases[phase].total for g in gpus if phase in g.phases))
            for phase in phases
            if marked
        ],
        "gpus": [_gpu(gpu, marked) for gpu in gpus],
        **trace_fields(trace),
    }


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
        "processes": [process_json(one) | {"node": one.node} for one in advice.processes],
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


def _figures(stats: GpuStats) -> Json:
    return {
        "seconds": round(stats.seconds, 3),
        **stats.split.as_json(),
        "utilization_ratio": stats.mean(UTILIZATION),
        "power_watts": stats.mean(POWER),
        "energy_joules": stats.joules,
        "peak_memory_bytes": stats.peak_memory,
        "nvlink_transmit_bytes": stats.total(NVLINK_OUT),
        "nvlink_receive_bytes": stats.total(NVLINK_IN),
        "pcie_transmit_bytes": stats.total(PCIE_OUT),
        "pcie_receive_bytes": stats.total(PCIE_IN),
    }

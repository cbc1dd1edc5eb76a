"""A report as the JSON of `gpumond report --json`. The text and the page are views of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpumond import __version__
from gpumond.analysis.advice.advisor import advise
from gpumond.analysis.advice.evidence import Advice
from gpumond.analysis.advice.headline import headline
from gpumond.analysis.figures import GpuIdJson, ReportedGpuJson, UsageJson
from gpumond.analysis.run import pace
from gpumond.analysis.run.gpu_summary import GpuSummary
from gpumond.analysis.run.names import GpuRef, name_nodes
from gpumond.analysis.run.stats import NVLINK_IN, NVLINK_OUT, PCIE_IN, PCIE_OUT, GpuStats, combined
from gpumond.analysis.run.summary import Summary
from gpumond.model.grouping import grouped
from gpumond.model.readings import FLOPS, POWER, UTILIZATION
from gpumond.model.shares import split_json
from gpumond.views.report.schema import AdviceJson, PaceChangeJson, ReportJson
from gpumond.wording.advice import Words, words
from gpumond.wording.findings import FindingJson, finding_json
from gpumond.wording.headline import LIKELY_REASONS, headline_text
from gpumond.wording.ranks import process_json
from gpumond.wording.stack_time import shares_json
from gpumond.wording.unchecked import sentence

if TYPE_CHECKING:
    from gpumond.traces.kernels import TraceSummary

Named = tuple[str | None, Summary, ReportJson]  # a run on a page; a lone one has no name


class Reported(NamedTuple):
    """One run."""

    files: list[str]
    job: str | None
    summary: Summary
    report: ReportJson

    def json(self) -> ReportJson:
        return {**self.report, "files": self.files, "job_id": self.job}

    def named(self, name: str | None) -> Named:
        return name, self.summary, self.report


def document(summary: Summary, trace: TraceSummary | None = None) -> ReportJson:
    advice, gpus = advise(summary, trace), summary.gpus
    phases = dict.fromkeys(phase for gpu in gpus for phase in gpu.phases)
    marked = any(phase is not None for phase in phases)
    said = [words(one, summary, trace) for one in advice]
    suspects, verdict = _suspects(summary, advice), headline(summary, advice, trace)
    report: ReportJson = {
        "schema_version": 1,
        "version": __version__,
        "simulated": any(origin.simulated for origin in summary.origins),
        "nodes": [origin.node for origin in summary.origins],
        "commands": list(dict.fromkeys(filter(None, (o.command for o in summary.origins)))),
        "dated": all(origin.dated for origin in summary.origins),
        "start": summary.start,
        "end": summary.end,
        "verdict": {
            "state": verdict.state,
            "text": headline_text(verdict, len(gpus), said[0].title if said else ""),
            "reasons": LIKELY_REASONS.get(verdict.topic, ()),
        },
        "advice": list(map(_advice, advice, said)),
        "findings": list(_findings(summary, advice, said)),
        "findings_left_out": summary.findings_left_out,
        "unchecked": [*_unchecked(summary), *summary.unseen],
        "pace_changes": list(_pace_changes(gpus)),
        "time_shares": list(map(shares_json, summary.time_groups())),
        "total": _sum([gpu.total for gpu in gpus]),
        "phases": [
            {"name": phase, **_sum([g.phases[phase].total for g in gpus if phase in g.phases])}
            for phase in phases
            if marked
        ],
        "gpus": [_gpu(gpu, marked, gpu.ref in suspects) for gpu in gpus],
        "trace": None,
        "trace_ranks": None,
        "operators": None,
        "launches": None,
    }
    if trace:
        from gpumond.views.report.traces import add_trace

        add_trace(report, trace)
    return report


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


def _findings(
    summary: Summary, advice: Sequence[Advice], said: Sequence[Words]
) -> Iterator[FindingJson]:
    profiled = any(origin.command for origin in summary.origins)
    for node, finding in summary.findings:
        result = finding_json(finding, node, owner=True, over=profiled)
        for number, (one, text) in enumerate(zip(advice, said, strict=True), 1):
            if one.stands_for(node, finding):
                result["advice"], result["advice_number"] = text.action, number
                break
        yield result


def _advice(advice: Advice, said: Words) -> AdviceJson:
    return {
        "kind": advice.kind,
        "title": said.title,
        "evidence": said.evidence,
        "action": said.action,
        "seconds_at_stake": advice.seconds_lost,
        "gpus": [_ref(ref) for ref in advice.gpus],
        "phases": advice.phases,
        "processes": [{**process_json(one), "node": one.node} for one in advice.processes],
    }


def _pace_changes(gpus: Sequence[GpuSummary]) -> Iterator[PaceChangeJson]:
    jobs = grouped((gpu.job, (gpu.ref, gpu.pace.changes())) for gpu in gpus)
    for shared in pace.largest(pace.shared_changes(map(dict, jobs.values()))):
        changed = set(shared.gpus)
        yield {
            "time": shared.change.time,
            "before_seconds": shared.change.before,
            "after_seconds": shared.change.after,
            "gpus": [_ref(gpu.ref) for gpu in gpus if gpu.ref in changed],
        }


def _ref(ref: GpuRef) -> GpuIdJson:
    return {"node": ref.node, "index": ref.card.index, "uuid": ref.card.uuid}


def _gpu(gpu: GpuSummary, marked: bool, suspect: bool) -> ReportedGpuJson:
    phases = gpu.phases.items() if marked else ()
    return {
        **_ref(gpu.ref),
        "model": gpu.ref.card.model,
        "memory_total_bytes": gpu.memory_total,
        **_figures(gpu.total),
        "phases": [{"name": name, **_figures(work.total)} for name, work in phases],
        "suspect": suspect,
    }


def _sum(gpus: Sequence[GpuStats]) -> UsageJson:
    """GPUs that run at different paces have no step time in common."""
    figures = _figures(combined(gpus))
    if (step := figures["step_seconds"]) and not pace.agree((one.step for one in gpus), step):
        figures["step_seconds"] = None
    return figures


def _figures(stats: GpuStats) -> UsageJson:
    return {
        "seconds": round(stats.seconds, 3),
        **split_json(stats.split, stats.unsplit),
        "step_seconds": stats.step,
        "flops_ratio": stats.mean(FLOPS),
        "utilization_ratio": stats.mean(UTILIZATION),
        "power_watts": stats.mean(POWER),
        "energy_joules": stats.joules,
        "peak_memory_bytes": stats.peak_memory,
        "nvlink_transmit_bytes": stats.total(NVLINK_OUT),
        "nvlink_receive_bytes": stats.total(NVLINK_IN),
        "pcie_transmit_bytes": stats.total(PCIE_OUT),
        "pcie_receive_bytes": stats.total(PCIE_IN),
    }

"""The JSON of `gpumond job --json`: a run's report, and what is known of the job."""

from collections.abc import Iterable, Sequence

from gpumond.analysis.figures import UsageJson
from gpumond.analysis.job.report import JobReport
from gpumond.analysis.run.summary import Summary
from gpumond.history.prometheus.job_runs import JobRun
from gpumond.views.report.document import document
from gpumond.views.report.schema import JobJson, ReportJson
from gpumond.wording.job import STATES, unseen


def job_document(
    report: JobReport, name: str, runs: Sequence[JobRun], warnings: Iterable[str]
) -> tuple[Summary, ReportJson]:
    """`runs` are all that this name has had. The page draws its charts from the summary."""
    summary = report.summary._replace(unseen=tuple(unseen(report, warnings)))
    result = document(summary)
    result["total"]["energy_joules"] = report.joules
    unmeasured = {node.name: node.unmeasured for node in report.history.nodes}
    for row in result["gpus"]:
        _blank(row, unmeasured[str(row["node"])])
    _blank(result["total"], frozenset.intersection(*unmeasured.values()))
    result["job"] = _job(report, name, runs)
    return summary, result


def _blank(figures: UsageJson, unmeasured: frozenset[str]) -> None:
    if "waiting" in unmeasured:
        figures["waiting_seconds"] = None
    if "working" in unmeasured:
        figures["working_seconds"] = figures["unsplit_seconds"] = None


def _job(report: JobReport, name: str, runs: Sequence[JobRun]) -> JobJson:
    run, nodes = report.history.run, report.history.nodes

    def known(figure: str) -> list[float]:
        return [node.figures[figure] for node in nodes if figure in node.figures]

    def number(one: JobRun) -> int:
        return [each for each in runs if each.cluster == one.cluster].index(one) + 1

    return {
        "job_id": run.job_id,
        "cluster": run.cluster or None,
        "user": run.user or None,
        "account": run.account or None,
        "state": STATES[report.state],
        "cpu_seconds": round(sum(known("cpu")), 3) if known("cpu") else None,
        "cpus": round(sum(known("cpus"))) or None,
        "host_memory_peak_bytes": max(known("host_memory_peak_bytes"), default=None),
        "host_memory_limit_bytes": max(known("host_memory_limit_bytes"), default=None),
        "name": name,
        "run": number(run),
        "other_runs": [
            {
                "run": number(other),
                "cluster": other.cluster or None,
                "user": other.user or None,
                "first_seen": other.first,
                "last_seen": other.last,
            }
            for other in runs
            if other is not run
        ],
    }

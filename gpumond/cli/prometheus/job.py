"""gpumond job: the report on a running or finished job, from Prometheus."""

import argparse
import gc
import json
import time

from gpumond.analysis.job.report import job_report
from gpumond.cli.prometheus import options
from gpumond.cli.saving import add_output_arguments, save_page
from gpumond.history.prometheus.job_history import read_run
from gpumond.history.prometheus.job_runs import JobRun, find_runs
from gpumond.history.runs.files import check_html_path
from gpumond.jobs.scheduler import local_scheduler
from gpumond.model.errors import UserError
from gpumond.views.report import text
from gpumond.views.report.job import job_document

MAX_ID_LENGTH = 400  # a namespace has up to 63 characters, and a name 253


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    ids = "its id, such as 4242, 4_0 for a task of an array, or NAMESPACE/NAME"
    add("job", metavar="JOB", help=ids)
    add_output_arguments(parser)
    runs = "which run of a requeued job or a reused id, from 1 (default: the latest)"
    add("--run", dest="number", metavar="N", type=int, help=runs)
    options.add_prometheus_arguments(parser, since="730d")


def run(args: argparse.Namespace) -> int:
    if not 0 < len(job := args.job.strip()) <= MAX_ID_LENGTH:
        raise UserError("expected a job's id, such as 4242, 4_0 or NAMESPACE/NAME")
    if args.html:
        check_html_path(args.html, [])
    since, client, now = options.since_seconds(args), options.connect(args), int(time.time()) + 1
    gc.set_threshold(50_000)  # a million points, with no reference cycles
    runs = find_runs(client, job, since, now)
    if not runs and client.warnings:
        raise UserError(
            f"{client.url} gave a partial answer without job {job} "
            f"({next(iter(client.warnings))}): ask again later"
        )
    if not runs:
        raise UserError(
            f"{client.url} has no job {job} in the last {args.since}: it held no GPU, has not "
            "started, or is past the retention"
        )
    history = read_run(client, _choose(runs, args))
    if not history.nodes:
        raise UserError(f"{client.url} has too little of job {job} yet: ask again in a minute")
    report = job_report(history, options.site_config(args).detect, now)
    summary, result = job_document(report, job, runs, client.warnings)
    save_page(args.html, [(None, summary, result)])
    print(json.dumps(result, indent=2) if args.json else text.full(result))
    return 0


def _choose(runs: list[JobRun], args: argparse.Namespace) -> JobRun:
    """Without --cluster, this machine's own if the id ran there, and else the latest run's."""
    clusters = {run.cluster.lower(): run.cluster for run in runs}
    cluster = args.cluster
    if cluster is None:
        own = local_scheduler().cluster() if len(clusters) > 1 else ""
        cluster = clusters[own] if own and own in clusters else runs[-1].cluster
    there = [run for run in runs if run.cluster == cluster]
    if not there:
        known = ", ".join(name or "one with no name" for name in clusters.values())
        raise UserError(f"cluster {cluster} has no job {args.job}, but these have: {known}")
    if args.number is not None and not 1 <= args.number <= len(there):
        raise UserError(f"--run: expected 1 to {len(there)} for job {args.job}")
    return there[(args.number or 0) - 1]

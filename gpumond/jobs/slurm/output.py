"""Finds a batch job's output file.

scontrol expands only some of sbatch's filename patterns, and expands again what the job's name
brings in. squeue prints the pattern as it was given, so it is expanded here as slurmstepd does.
"""

import os
import re
from collections.abc import Iterator, Mapping

from gpumond.jobs.slurm.config import SlurmConfig
from gpumond.jobs.slurm.controller import Controller, NoAnswer

NO_ARRAY_TASK = 4294967294  # what %a gives outside an array
MAX_WIDTH = 10
FIELDS = (
    "JobID", "BatchFlag", "BatchHost", "ArrayJobID", "ArrayTaskID", "RestartCnt", "UserName",
    "Name", "WorkDir", "StdOut",
)  # fmt: skip

_SYMBOL = re.compile(r"%([0-9]*)(.)", re.DOTALL)


def batch_job(config: SlurmConfig, job_id: str) -> dict[str, str] | None:
    """FIELDS of the job, or None if it is no batch job."""
    for job in Controller(config).job_rows(job_id, FIELDS):
        if job["JobID"] == job_id:
            return job if job["BatchFlag"] != "0" else None
    raise NoAnswer(f"squeue does not list job {job_id}")


def output_paths(job: Mapping[str, str], environment: Mapping[str, str]) -> list[str]:
    """Where the output may be, likeliest first: Slurm's releases differ in the details."""
    folder = job["WorkDir"].rstrip("/") + "/"
    paths = []
    for spelling in _spellings(job):
        start = "" if spelling.startswith("/") else folder
        if "\\" in spelling:  # it turns the symbols off
            unescaped = re.sub(r"\\(\\?)", r"\1", spelling)
            paths += [start + spelling.replace("\\", ""), start[:-1] + unescaped]
        else:
            paths += [start + _expand(spelling, values) for values in _symbols(job, environment)]
    return list(dict.fromkeys(paths))


def _spellings(job: Mapping[str, str]) -> Iterator[str]:
    """For the default, squeue adds the folder, which is no pattern. Before 24.05 it omits %a."""
    name = job["StdOut"].removeprefix(job["WorkDir"] + "/")
    if name == f"slurm-{job['JobID']}.out" and job["ArrayTaskID"].isdecimal():
        yield "slurm-%A_%a.out"
    yield job["StdOut"]
    yield name


def _symbols(
    job: Mapping[str, str], environment: Mapping[str, str]
) -> Iterator[dict[str, int | str]]:
    in_array = job["ArrayTaskID"].isdecimal()
    task = int(job["ArrayTaskID"]) if in_array else NO_ARRAY_TASK
    number = int(job["JobID"])
    values: dict[str, int | str] = {
        "%": "%", "A": int(job["ArrayJobID"]) if in_array else number, "a": task, "J": number,
        "j": number, "n": 0, "s": "batch", "t": 0, "u": job["UserName"], "x": job["Name"],
    }  # fmt: skip
    # Once a job is requeued, the controller counts the run that is to come.
    restarts = int(environment.get("SLURM_JOB_RESTART_COUNT") or job["RestartCnt"])
    recent: dict[str, int | str] = {"r": restarts, "S": environment.get("SLURM_JOB_SLUID", "%S")}
    for node in os.uname().nodename.partition(".")[0], job["BatchHost"]:
        yield {**values, "N": node, "b": task % 10, **recent}
        yield {**values, "N": node, "b": task % 10}
        yield {**values, "N": node}


def _expand(pattern: str, values: Mapping[str, int | str]) -> str:
    def replace(symbol: re.Match[str]) -> str:
        value = values.get(symbol[2], symbol[0])
        width = min(int(symbol[1][:20] or 0), MAX_WIDTH)
        return value if isinstance(value, str) else str(value).zfill(width)

    return _SYMBOL.sub(replace, pattern)

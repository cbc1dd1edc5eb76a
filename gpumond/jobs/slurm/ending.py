"""Describes any user's job as slurmctld has it now, and cancels or requeues it."""

from gpumond.jobs.slurm.config import SlurmConfig
from gpumond.jobs.slurm.controller import Controller, NoAnswer, UnknownJob
from gpumond.jobs.slurm.hostlist import expand
from gpumond.jobs.slurm.scontrol import plain
from gpumond.model.errors import UserError
from gpumond.model.job import Ending, JobPart, ScheduledJob

FIELDS = (
    "JobID", "ArrayJobID", "ArrayTaskID", "HetJobID", "UserID", "UserName", "State", "StartTime",
    "RestartCnt", "BatchFlag", "Requeue", "Partition", "QOS", "Account", "NodeList",
)  # fmt: skip


def describe(config: SlurmConfig, job_id: str) -> ScheduledJob | None:
    if not (job_id.isascii() and job_id.isdecimal()):
        return None
    rows = [row for row in _rows(config, job_id) if row["JobID"] == job_id]
    if rows and (leader := rows[0]["HetJobID"]).isdecimal() and int(leader):
        rows = sorted(_rows(config, leader), key=lambda row: row["JobID"] != leader)
    if not rows:
        return None
    first, states = rows[0], [row["State"].lower() for row in rows]
    if "running" in states and not first["StartTime"].isdecimal():
        raise UserError(f"squeue gave the start of job {job_id} as {first['StartTime']!r}")
    # One task has the array's own number, which to scancel and scontrol means all its tasks.
    task = first["ArrayTaskID"]
    return ScheduledJob(
        f"{first['ArrayJobID']}_{task}" if task.isdecimal() else first["JobID"],
        first["UserName"],
        int(first["UserID"]),
        next((state for state in states if state != "running"), "running"),
        int(first["StartTime"]) if first["StartTime"].isdecimal() else 0,
        int(first["RestartCnt"]),
        first["BatchFlag"] != "0" and first["Requeue"] != "0",
        tuple(
            JobPart(
                row["JobID"],
                tuple(expand(row["NodeList"])),
                *(plain(row[field]) for field in ("Partition", "QOS", "Account")),
            )
            for row in rows
        ),
    )


def end(config: SlurmConfig, job: ScheduledJob, how: Ending) -> None:
    command = ("scontrol", "requeue") if how == "requeue" else ("scancel",)
    try:
        said = Controller(config).run(*command, job.name)
    except NoAnswer as error:
        said = str(error)
    # scancel can fail and still exit with 0, and a command that timed out may have worked.
    after = describe(config, job.parts[0].id)
    if after and after.run == job.run and after.state == "running":
        raise UserError(f"it still runs after {command[0]}, which said: {said.strip()[:200]}")


def _rows(config: SlurmConfig, job_id: str) -> list[dict[str, str]]:
    try:
        return Controller(config).job_rows(job_id, FIELDS)
    except UnknownJob:
        return []
    except NoAnswer as error:
        raise UserError(f"cannot ask Slurm: {error}") from None

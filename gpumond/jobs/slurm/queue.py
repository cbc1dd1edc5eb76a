"""Finds the job that the user means among Slurm's."""

import os
import re
from typing import NamedTuple

from gpumond.jobs.slurm.config import SlurmConfig
from gpumond.jobs.slurm.controller import Controller, NoAnswer, UnknownJob
from gpumond.jobs.slurm.hostlist import expand
from gpumond.model.errors import UserError
from gpumond.model.text import abridged

SECONDS = 4.0  # of the 15 that the whole command has
_JOB_ID = re.compile(r"[0-9]{1,10}([_+][0-9]{1,10})?")


class QueueRow(NamedTuple):
    """A job, a task of an array, or a part of a heterogeneous job."""

    number: str  # what srun --jobid takes
    id: str  # as squeue shows it: 4, 4_0 or 4+1
    uid: str
    user: str
    state: str
    hosts: str
    name: str

    @property
    def job(self) -> str:
        return self.id.partition("+")[0]

    @property
    def nodes(self) -> list[str]:
        return list(expand(self.hosts))


def own_running(config: SlurmConfig) -> list[QueueRow]:
    return _squeue(config, "--states=R", f"--user={os.getuid()}")


def running_parts(config: SlurmConfig, job: str, by_number: bool = False) -> list[QueueRow]:
    """The job's rows, or an error that says why it cannot be looked at.

    One task of an array has the array's own number. `by_number` means that task.
    """
    if not _JOB_ID.fullmatch(job):
        raise UserError(f"{job!r} is no job: give a number such as 42, 42_0 or pid-4711")
    rows = _squeue(config, "--states=all", f"--jobs={job}")
    rows = [row for row in rows if not by_number or "_" not in row.id or row.number == job]
    if not rows:
        raise UserError(f"Slurm knows no job {job}; it may have ended a while ago")
    first, running = rows[0], [row for row in rows if row.state == "RUNNING"]
    if first.uid != str(os.getuid()):
        way = "only its owner can look into it"
        if os.getuid() == 0:  # Slurm does not let even root start a step in another's job
            way = "run this as that user, or `gpumond why --pid PID` on the job's node"
        raise UserError(f"job {job} belongs to {first.user}; {way}")
    if not running:
        state = first.state.lower().replace("_", " ")
        raise UserError(
            f"job {job} is not running (Slurm says: {state}), so it has no ranks to see"
        )
    if len({row.job for row in running}) > 1:
        raise UserError(
            f"job {job} is an array; name one task: {abridged([r.id for r in running])}"
        )
    return running


def _squeue(config: SlurmConfig, *arguments: str) -> list[QueueRow]:
    mark = f"|{os.urandom(8).hex()}|"  # no job's name can imitate it
    layout = "".join(f"{mark}%{field}" for field in "AiUuTNj")
    try:
        text = Controller(SECONDS).run(config, "squeue", "-ah", *arguments, f"--format={layout}")
    except UnknownJob:
        return []
    except NoAnswer as error:
        raise UserError(
            f"cannot ask Slurm: {error}; on the job's node, `gpumond why --pid PID` needs no Slurm"
        ) from None
    cells = [cell.strip() for cell in text.split(mark)[1:]]
    width = len(QueueRow._fields)
    return [QueueRow(*cells[at : at + width]) for at in range(0, len(cells) - width + 1, width)]

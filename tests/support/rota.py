"""A second scheduler, as small as one can be: a JSON file lists its jobs, and it has one node."""

import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from gpumond.host.procfs import Procfs
from gpumond.jobs import scheduler
from gpumond.jobs.owners import Owners
from gpumond.model.checkup import Checkup
from gpumond.model.errors import UserError
from gpumond.model.job import Allocation, Hold, Job, JobPart, ScheduledJob

VARIABLE = "ROTA_FOLDER"
NODE = "rota-1"
_INSTALL = (
    f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); "
    "from tests.support import rota; rota.scheduler.SCHEDULERS.append(rota.Rota); "
)


def install(folder, monkeypatch, jobs):
    """`jobs` has the `gpus` and `pids` of each job, by its id. Slurm stays first in the list."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    monkeypatch.setenv(VARIABLE, str(folder))
    monkeypatch.setenv("SLURM_CONF", str(folder / "absent.conf"))
    monkeypatch.setattr(scheduler, "SCHEDULERS", [*scheduler.SCHEDULERS, Rota])


class RotaJob(NamedTuple):
    id: str
    nodes: tuple[str, ...] = (NODE,)
    node_noun, indexes, at_once, start_seconds = "node", {}, 1, 0

    def run(self, command):
        python, flag, code, *arguments = command(self.id)
        words = python, flag, _INSTALL + code, *arguments
        yield subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


class Rota:
    """It is its own Tracker."""

    name = "Rota"
    settling = False

    def __init__(self, settings):
        self._folder = Path(os.environ[VARIABLE])
        self._jobs = json.loads((self._folder / "jobs.json").read_text())
        self._owners = Owners(lambda lineage, _: self.job_of(lineage[0].pid))

    def update(self, gpus, now, settings):
        self._owners.update(gpus, now, settings.slurm)
        jobs = (
            Job(job_id, tuple(map(Hold, job["gpus"])), "ada", "physics", source="timetable")
            for job_id, job in self._jobs.items()
        )
        return Allocation(tuple(jobs), self._owners.by_pid, "rota", complete=True, private=True)

    def close(self):
        pass

    def tracker(self, pods):
        return self

    def is_here(self):
        return True

    def cluster(self):
        return ""

    def node(self):
        return NODE

    def hides_jobs(self):
        return True

    def secret(self):
        return b""

    def own_job(self):
        return self.job_of(os.getpid())

    def job_of(self, pid):
        return next((job_id for job_id, job in self._jobs.items() if pid in job["pids"]), None)

    def users_jobs(self):
        return dict.fromkeys(self._jobs, "train")

    def find_job(self, job_id, is_own):
        if job_id not in self._jobs:
            raise UserError(f"Rota has no job {job_id}")
        return RotaJob(job_id)

    def job_processes(self, job_id):
        return list(map(Procfs().task, self._jobs[job_id]["pids"]))

    def drain(self, reason, seconds, supersedes):
        (self._folder / "drained").write_text(reason)
        return f"took {NODE} off the rota"

    def mark(self, fault, reason):
        return False

    def describe(self, job_id):
        if job_id not in self._jobs:
            return None
        parts = (JobPart(job_id, (NODE,), account="physics"),)
        return ScheduledJob(job_id, "ada", 1000, "running", 0, 0, False, parts)

    def end(self, job, how):
        del self._jobs[job.name]
        (self._folder / "jobs.json").write_text(json.dumps(self._jobs))

    def examine(self, gpus, mismatches):
        yield Checkup("ok", "Rota", f"{len(self._jobs)} job on a node with {len(gpus)} GPUs")

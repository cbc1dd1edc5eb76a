"""Queries slurmctld through scontrol and squeue. Every call here can take seconds."""

import contextlib
import os
import re
import select
import signal
import subprocess
import time

from gpumond.jobs.slurm.config import SlurmConfig, find_program
from gpumond.jobs.slurm.gres import Version
from gpumond.jobs.slurm.scontrol import JobOwner, JobRecord, plain, records, time_format

TIMEOUT_SECONDS = 10.0
MAX_OUTPUT_BYTES = 2**22


class NoAnswer(Exception):
    """The command failed, for the reason given."""


class UnknownJob(NoAnswer):
    """Slurm does not know the job or, under PrivateData, will not tell us of it."""


class Controller:
    def __init__(self, timeout: float = TIMEOUT_SECONDS) -> None:
        self._timeout = timeout
        self._secret = os.urandom(8).hex()
        self._child: subprocess.Popen[bytes] | None = None

    def job(self, config: SlurmConfig, job_id: str) -> JobRecord | None:
        """None if the job has no allocation on this node. One command as a rule, three at most."""
        text = self.run(config, "scontrol", "show", "job", "-d", job_id)
        found = records(text, job_id, config.node, self._secret)
        cut_short = len(text) > MAX_OUTPUT_BYTES / 2 and not found
        if not cut_short and len(found) < 2 and all(record.owner for record in found):
            return found[0] if found else None

        name, owner = self._squeue_row(config, job_id)
        if len(found) != 1:  # query a single array task, as 4_2
            text = self.run(config, "scontrol", "show", "job", "-d", name)
            found = records(text, job_id, config.node, self._secret)
        return found[0]._replace(owner=owner) if len(found) == 1 else None

    def jobs_here(self, config: SlurmConfig) -> frozenset[str]:
        text = self.run(config, "squeue", "-ah", "-t", "R,S", "-w", config.node, "-o", "%A")
        return frozenset(filter(str.isdecimal, text.split("\n")))

    def version(self, config: SlurmConfig) -> Version | None:
        """That of the programs on this node, which answer without the controller."""
        try:
            text = self.run(config, "scontrol", "--version")
        except NoAnswer:
            return None
        found = re.search(r"^slurm\S* ([0-9]+)\.([0-9]+)\.([0-9]+)", text, re.MULTILINE)
        return tuple(map(int, found.groups())) if found else None

    def run(self, config: SlurmConfig, name: str, *arguments: str, errors: str = "replace") -> str:
        # Without a configuration, Slurm's commands would go looking for one in the DNS.
        if not config.conf or not (program := find_program(name)):
            raise NoAnswer(f"{name if config.conf else 'slurm.conf'} was not found")
        overrides = ("SCONTROL_", "SQUEUE_", "SLURM_CLUSTERS", "SLURM_BITSTR_LEN")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(overrides)}
        environment |= {"SLURM_CONF": str(config.conf), "SLURM_BITSTR_LEN": "0"}
        environment["SLURM_TIME_FORMAT"] = time_format(self._secret)
        try:
            child = self._child = subprocess.Popen(
                [program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            raise NoAnswer(f"cannot run {program}: {error.strerror}") from None
        with child:
            try:
                data, code = self._output(child)
            except subprocess.TimeoutExpired:
                raise NoAnswer(f"{name} gave no answer in {self._timeout:.0f} s") from None
            finally:
                self.interrupt()
        text = data.decode(errors=errors)
        if code and "Invalid job id" in text:
            raise UnknownJob("Invalid job id")
        if code:
            raise NoAnswer(text.strip().rpartition("\n")[2][:200] or f"{name} failed")
        return text

    def interrupt(self) -> None:
        """Kills the running command's process group, since scontrol may be a wrapper script."""
        if (child := self._child) and child.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)

    def _output(self, child: "subprocess.Popen[bytes]") -> tuple[bytearray, int]:
        assert child.stdout
        deadline, data = time.monotonic() + self._timeout, bytearray()
        poll = select.poll()
        poll.register(child.stdout)
        while len(data) < MAX_OUTPUT_BYTES:
            left = max(0.0, deadline - time.monotonic())
            if not left or not poll.poll(left * 1000):
                raise subprocess.TimeoutExpired(child.args, self._timeout)
            if not (chunk := os.read(child.stdout.fileno(), 2**16)):
                return data, child.wait(left)
            data += chunk
        return data, 0

    def _squeue_row(self, config: SlurmConfig, job_id: str) -> tuple[str, JobOwner | None]:
        """The job's id in the form 4_2 or 4+1, and its user. This output has no free text."""
        layout = f"{self._secret} %A %i %U %u %a"
        text = self.run(config, "squeue", "-h", "-j", job_id, "-o", layout)
        for row in text.split(self._secret)[1:]:
            number, name, uid, user, account, *_ = *row.split(), *[""] * 5
            if number == job_id and uid.isdecimal():
                return name, JobOwner(user, int(uid), plain(account))
        return job_id, None

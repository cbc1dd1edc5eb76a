"""Talks to slurmctld through scontrol and squeue. Every call here can take seconds."""

import contextlib
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Callable, Sequence

from gpumond.jobs.slurm.config import SlurmConfig, find_program
from gpumond.jobs.slurm.gres import Version
from gpumond.jobs.slurm.scontrol import JobOwner, JobRecord, plain, records

TIMEOUT_SECONDS = 10.0
MAX_OUTPUT_BYTES = 2**22
MAX_REASON = 200


class NoAnswer(Exception):
    """The command failed, for the reason given."""


class UnknownJob(NoAnswer):
    """Slurm does not know the job or, under PrivateData, will not tell us of it."""


class Controller:
    def __init__(self, config: SlurmConfig, timeout: float = TIMEOUT_SECONDS) -> None:
        self.config, self._timeout = config, timeout
        self._secret = os.urandom(8).hex()
        self._child: subprocess.Popen[bytes] | None = None

    def job(self, job_id: str) -> JobRecord | None:
        """None if the job has no allocation on this node. One command as a rule, three at most."""
        text = self.run("scontrol", "show", "job", "-d", job_id)
        found = records(text, job_id, self.config.node, self._secret)
        cut_short = len(text) > MAX_OUTPUT_BYTES / 2 and not found
        if not cut_short and len(found) < 2 and all(record.owner for record in found):
            return found[0] if found else None

        name, owner = self._squeue_row(job_id)
        if len(found) != 1:  # query a single array task, as 4_2
            text = self.run("scontrol", "show", "job", "-d", name)
            found = records(text, job_id, self.config.node, self._secret)
        return found[0]._replace(owner=owner) if len(found) == 1 else None

    def jobs_here(self) -> frozenset[str]:
        text = self.run("squeue", "-ah", "-t", "R,S", "-w", self.config.node, "-o", "%A")
        return frozenset(filter(str.isdecimal, text.split("\n")))

    def version(self) -> Version | None:
        """That of the programs on this node, which answer without the controller."""
        try:
            text = self.run("scontrol", "--version")
        except NoAnswer:
            return None
        found = re.search(r"^slurm\S* ([0-9]+)\.([0-9]+)\.([0-9]+)", text, re.MULTILINE)
        return tuple(map(int, found.groups())) if found else None

    def squeue(self, fields: str, *arguments: str) -> list[list[str]]:
        """A row for each job. `fields` are the letters that --format takes."""
        mark = f"|{self._secret}|"  # no job's name can imitate it
        layout = "".join(f"{mark}%{field}" for field in fields)
        text = self.run("squeue", "-h", *arguments, f"--format={layout}")
        cells, width = [cell.strip() for cell in text.split(mark)[1:]], len(fields)
        return [cells[at : at + width] for at in range(0, len(cells) - width + 1, width)]

    def job_rows(self, job_id: str, fields: Sequence[str]) -> list[dict[str, str]]:
        """`fields` as --Format names them; times are in seconds. An array has many rows."""
        mark = f"|{os.urandom(8).hex()}"  # no name can imitate it
        # The first column takes in any warning that squeue prints before the row.
        layout = ",".join(f"{field}:0{mark}" for field in ("JobID", *fields))
        arguments = "-ah", "-t", "all", "-j", job_id, "-O", layout
        text = self.run("squeue", *arguments, errors="surrogateescape")
        cells = [cell.removeprefix(self._secret) for cell in text.split(mark)]
        starts = range(1, len(cells) - len(fields), len(fields) + 1)
        return [dict(zip(fields, cells[at : at + len(fields)], strict=True)) for at in starts]

    def drain(self, reason: str, supersedes: Callable[[str], bool]) -> str:
        """Returns the outcome as a sentence. It never resumes a node."""
        node = self.config.node
        try:
            shown = self.run("scontrol", "show", "node", node)
            if len(states := re.findall(r"^   State=(\S+)", shown, re.MULTILINE)) != 1:
                return f"not drained: Slurm has no single node named {node}"
            old = re.search(r"^   Reason=(.*)", shown, re.MULTILINE)
            drained, down = "DRAIN" in states[0], re.search("DOWN|FAIL", states[0])
            is_graver = old and drained and supersedes(old[1])
            if down or ((old or drained) and not is_graver):
                return f"{node} is left as it is: it has a reason or is out of service already"
            text = reason.replace('"', "'")[:MAX_REASON]
            self.run("scontrol", "update", f"nodename={node}", "state=drain", f"reason={text}")
        except NoAnswer as error:
            return f"not drained: {error}"
        return f"updated the reason of {node}" if old else f"drained {node}"

    def run(self, name: str, *arguments: str, errors: str = "replace") -> str:
        # Without a configuration, Slurm's commands would go looking for one in the DNS.
        if not (conf := self.config.conf) or not (program := find_program(name)):
            raise NoAnswer(f"{name if conf else 'slurm.conf'} was not found")
        overrides = ("SCONTROL_", "SQUEUE_", "SCANCEL_", "SLURM_CLUSTERS", "SLURM_BITSTR_LEN")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(overrides)}
        environment |= {"SLURM_CONF": str(conf), "SLURM_BITSTR_LEN": "0"}
        environment["SLURM_TIME_FORMAT"] = f"{self._secret}%s"  # 31 characters at most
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

    def _squeue_row(self, job_id: str) -> tuple[str, JobOwner | None]:
        """The job's id in the form 4_2 or 4+1, and its user. This output has no free text."""
        for number, name, uid, user, account in self.squeue("AiUua", "-j", job_id):
            if number == job_id and uid.isdecimal():
                return name, JobOwner(user, int(uid), plain(account))
        return job_id, None

"""Asks a running daemon through its socket."""

import json
import socket
from pathlib import Path

from gpumond.daemon import state_dir
from gpumond.jobs.slurm.inside import own_job
from gpumond.model.errors import UserError
from gpumond.model.snapshot import Json
from gpumond.model.split import TimeSplit

ANSWER_SECONDS = 3.0


def ask_daemon(folder: str | None, request: str, timeout: float = ANSWER_SECONDS) -> Json | None:
    for candidate in [Path(folder)] if folder else state_dir.for_commands(own_job()):
        try:
            with socket.socket(socket.AF_UNIX) as sock:
                sock.settimeout(timeout)
                with state_dir.socket_address(candidate) as address:
                    sock.connect(address)
                sock.sendall(request.encode())
                answer: Json = json.loads(sock.makefile("rb").read())
        except (OSError, ValueError):
            continue
        if "error" in answer:
            raise UserError(answer["error"])
        if "gpus" in answer and "unchecked" not in answer:
            return _from_older_daemon(answer)
        return answer
    return None


def tell_daemon(folder: str | None, request: str) -> Json:
    if (answer := ask_daemon(folder, request, timeout=10)) is None:
        raise UserError(f"no gpumond daemon answers{f' in {folder}' if folder else ''}")
    return answer


def _from_older_daemon(status: Json) -> Json:
    """One that has not been restarted since an upgrade has no time split for its GPUs."""
    for gpu in status["gpus"]:
        gpu.update(unchecked=[], recent=TimeSplit().as_json())
    for job in status["jobs"]:
        known = sum(job[f"{state}_seconds"] or 0 for state in ("working", "waiting", "idle"))
        job.update(unchecked=[], unknown_seconds=max(job["allocated_seconds"] - known, 0))
    why = (
        "The daemon is older than this command, and does not say what it cannot judge: restart it."
    )
    return status | {"unchecked": [why], "failing_checks": []}

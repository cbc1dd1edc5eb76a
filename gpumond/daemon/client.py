"""How a command asks the daemon, or else reads the node's status from the driver."""

import argparse
import gc
import json
import socket
import struct
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import cast

from gpumond.daemon import state_dir
from gpumond.export.status_schema import LiveGpuJson, StatusJson
from gpumond.jobs.scheduler import local_scheduler, own_job
from gpumond.model.errors import UserError
from gpumond.model.finding import Unchecked
from gpumond.model.gpu import Card
from gpumond.model.poll import NO_LIBRARY, NOT_LOADED
from gpumond.model.snapshot import Json

ANSWER_SECONDS = 10.0
RETRY_SECONDS = 0.1
READ_SECONDS = 8.0
WATCH_SECONDS = 2  # the daemon's default interval

Note = Callable[[str], None]  # tells the user of something beside the status


class Unreachable(UserError):
    """A daemon may be there. It may know of a fault or be paused, so the driver is no stand-in."""


def ask_daemon(folder: str | None, request: str, timeout: float = ANSWER_SECONDS) -> Json | None:
    """None if there is no daemon: its socket is missing, or refuses the connection."""
    deadline = time.monotonic() + timeout
    for candidate in [Path(folder)] if folder else state_dir.for_commands(own_job()):
        if (answer := _ask(candidate, request, deadline)) is None:
            continue
        if "error" in answer:
            raise UserError(answer["error"])
        return answer
    return None


def ask_status(folder: str | None, timeout: float = ANSWER_SECONDS) -> StatusJson | None:
    return cast(StatusJson | None, ask_daemon(folder, "status", timeout))


def tell_daemon(folder: str | None, request: str) -> Json:
    if (answer := ask_daemon(folder, request)) is None:
        raise UserError(f"no gpumond daemon answers{f' in {folder}' if folder else ''}")
    return answer


def _ask(folder: Path, request: str, deadline: float) -> Json | None:
    while True:
        try:
            answer: Json = json.loads(_exchange(folder, request, deadline))
            return answer
        except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
            return None
        except (ConnectionError, BlockingIOError, TimeoutError, ValueError):
            # A crowded daemon drops connections, before or in the middle of its answer.
            if time.monotonic() + RETRY_SECONDS >= deadline:
                raise Unreachable(f"the daemon does not answer in {folder}") from None
            time.sleep(RETRY_SECONDS)
        except OSError as error:
            raise Unreachable(f"cannot ask the daemon in {folder}: {error.strerror}") from None


def _exchange(folder: Path, request: str, deadline: float) -> bytes:
    def seconds_left() -> float:
        return max(0.001, deadline - time.monotonic())

    with socket.socket(socket.AF_UNIX) as sock:
        # With `settimeout`, a full backlog would fail at once. This way we queue for a place.
        timeval = struct.pack("ll", *divmod(int(seconds_left() * 10**6), 10**6))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
        with state_dir.socket_address(folder) as address:
            sock.connect(address)
        sock.sendall(request.encode())
        sock.settimeout(seconds_left())
        return b"".join(iter(lambda: sock.recv(2**16), b""))


def node_statuses(
    folder: str | None, note: Note, watching: bool = False
) -> Generator[StatusJson, None, None]:
    """Yields a fresh status on each `next`. A `watching` caller asks at the daemon's own pace."""
    job = own_job()
    while (status := ask_status(folder)) is not None:
        if job and status["source"] != "demo":
            status = only_gpus(status, [g for g in status["gpus"] if job in g["job_ids"]])
            if not status["gpus"] and status["paused_until"] is None:
                break  # the daemon has not looked the job up yet
        yield status
    if not (job or folder):
        yield from _from_own_jobs(note)
    why = Unchecked("no_daemon" if status is None else "job_unknown")
    yield from _read_directly(folder, why, note, watching)


def why_unread(status: StatusJson) -> str:
    """Why the driver gives no readings. A login node is not meant to have one."""
    problem = status["nvml"]["problem"] or "the NVIDIA driver has not answered yet"
    lacks_driver = problem in (NO_LIBRARY, NOT_LOADED)
    if not lacks_driver or status["scheduler"] == "kubernetes" or not local_scheduler().is_here():
        return problem
    fact = NOT_LOADED if problem == NOT_LOADED else "this machine has no NVIDIA library"
    return f"{fact}. On a login node, `gpumond top JOB` shows the GPUs of a running job."


def _from_own_jobs(note: Note) -> Iterator[StatusJson]:
    """Such a daemon sees its job's GPUs alone, so the node's own daemon comes first."""
    folders = {job: str(folder) for job, folder in state_dir.of_own_jobs().items()}
    answers = {job: ask_status(folder) for job, folder in folders.items()}
    running = [job for job, answer in answers.items() if answer]
    for job in running:
        note(
            f"this is your daemon inside job {job}, which sees that job's GPUs alone"
            if job == running[0]
            else f"for your daemon inside job {job}, give --state-dir {folders[job]}"
        )
    status = answers[running[0]] if running else None
    while status:
        yield status
        status = ask_status(folders[running[0]])


def only_gpus(status: StatusJson, gpus: list[LiveGpuJson]) -> StatusJson:
    indexes = {gpu["index"] for gpu in gpus}
    elsewhere = {text for gpu in status["gpus"] for text in gpu["unchecked"]}
    elsewhere -= {text for gpu in gpus for text in gpu["unchecked"]}
    return status | {
        "gpus": gpus,
        "jobs": [job for job in status["jobs"] if indexes.intersection(job["gpus"])],
        "findings": [found for found in status["findings"] if indexes.intersection(found["gpus"])],
        "unchecked": [text for text in status["unchecked"] if text not in elsewhere],
    }


def select(status: StatusJson, wanted: str | None) -> StatusJson:
    """Cuts a status down to the GPUs that -i names."""
    if wanted is None or not status["nvml"]["up"]:
        return status
    chosen = []
    for word in wanted.split(","):
        matches = [gpu for gpu in status["gpus"] if _is_named(gpu, word.strip().lower())]
        if not matches:
            raise UserError(f"no GPU has the index, PCI bus id or UUID {word!r}")
        chosen += matches
    return only_gpus(status, [gpu for gpu in status["gpus"] if gpu in chosen])


def _is_named(gpu: LiveGpuJson, word: str) -> bool:
    card = Card(gpu["index"], gpu["uuid"], pci_bus_id=gpu["pci_bus_id"])
    return card.is_named(word) or any(word == mig["uuid"].lower() for mig in gpu["mig"])


def _read_directly(
    folder: str | None, why: Unchecked, note: Note, watching: bool
) -> Iterator[StatusJson]:
    from gpumond.daemon import layers
    from gpumond.daemon.config import Config
    from gpumond.daemon.pipeline import Pipeline
    from gpumond.export.status import status

    gc.freeze()  # collecting the modules' objects at exit would take a tenth of the command's time
    # A user is waiting, so there is no jitter and the intervals are short.
    every = f"{WATCH_SECONDS if watching else 1}s"
    eager = {"slurm.jitter": "0", "interval": every, "idle-interval": every}
    config = layers.load(Config, argparse.Namespace(state_dir=folder, **eager))
    with closing(Pipeline(config, patience=READ_SECONDS / 2)) as pipeline:
        if why.reason == "no_daemon":
            for problem in pipeline.recall():
                note(problem)
        while True:
            snapshot = pipeline.first_snapshot(READ_SECONDS)
            verdict = snapshot.verdict
            if not watching:
                rest = (one for one in verdict.unchecked if one.reason != "few_readings")
                verdict = verdict._replace(unchecked=(why, *rest))
            yield status(snapshot._replace(verdict=verdict))

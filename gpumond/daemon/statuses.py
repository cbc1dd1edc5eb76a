"""How a command learns the node's status: from the daemon, or else from the driver."""

import argparse
import gc
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from gpumond.daemon import state_dir
from gpumond.daemon.client import ask_daemon
from gpumond.jobs.scheduler import own_job
from gpumond.model.errors import UserError
from gpumond.model.finding import Unchecked
from gpumond.model.gpu import Card
from gpumond.model.snapshot import Json

READ_SECONDS = 8.0

Note = Callable[[str], None]  # tells the user of something beside the status


def node_statuses(folder: str | None, note: Note) -> Generator[Json, None, None]:
    """Yields a fresh status on each `next`."""
    job = own_job()
    while (status := ask_daemon(folder, "status")) is not None:
        if job and status["source"] != "demo":
            status = only_gpus(status, [g for g in status["gpus"] if job in g["job_ids"]])
            if not status["gpus"] and status["paused_until"] is None:
                break  # the daemon has not looked the job up yet
        yield status
    if not (job or folder):
        yield from _from_own_jobs(note)
    why = Unchecked("no_daemon" if status is None else "job_unknown")
    yield from _read_directly(folder, why, note)


def _from_own_jobs(note: Note) -> Iterator[Json]:
    """Such a daemon sees its job's GPUs alone, so the node's own daemon comes first."""
    folders = {job: str(folder) for job, folder in state_dir.of_own_jobs().items()}
    answers = {job: ask_daemon(folder, "status") for job, folder in folders.items()}
    running = [job for job, answer in answers.items() if answer]
    for job in running:
        note(
            f"this is your daemon inside job {job}, which sees that job's GPUs alone"
            if job == running[0]
            else f"for your daemon inside job {job}, give --state-dir {folders[job]}"
        )
    for job in running[:1]:
        status = answers[job]
        while status:
            yield status
            status = ask_daemon(folders[job], "status")


def only_gpus(status: Json, gpus: list[Json]) -> Json:
    indexes = {gpu["index"] for gpu in gpus}
    elsewhere = {text for gpu in status["gpus"] for text in gpu["unchecked"]}
    elsewhere -= {text for gpu in gpus for text in gpu["unchecked"]}
    return status | {
        "gpus": gpus,
        "jobs": [job for job in status["jobs"] if indexes.intersection(job["gpus"])],
        "findings": [found for found in status["findings"] if indexes.intersection(found["gpus"])],
        "unchecked": [text for text in status["unchecked"] if text not in elsewhere],
    }


def select(status: Json, wanted: str | None) -> Json:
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


def _is_named(gpu: Json, word: str) -> bool:
    card = Card(gpu["index"], gpu["uuid"], pci_bus_id=gpu["pci_bus_id"])
    return card.is_named(word) or any(word == mig["uuid"].lower() for mig in gpu["mig"])


def _read_directly(folder: str | None, why: Unchecked, note: Note) -> Iterator[Json]:
    from gpumond.daemon import layers
    from gpumond.daemon.config import Config
    from gpumond.daemon.pipeline import Pipeline
    from gpumond.export.status import status

    gc.freeze()  # collecting the modules' objects at exit would take a tenth of the command's time
    # A user is waiting, so there is no jitter and the intervals are short.
    eager = {"slurm.jitter": "0", "interval": "1s", "idle-interval": "1s"}
    config = layers.load(Config, argparse.Namespace(state_dir=folder, **eager))
    with closing(Pipeline(config, patience=READ_SECONDS / 2)) as pipeline:
        if why.reason == "no_daemon":
            for problem in pipeline.recall():
                note(problem)
        while True:
            snapshot = pipeline.first_snapshot(READ_SECONDS)
            rest = (one for one in snapshot.verdict.unchecked if one.reason != "few_readings")
            verdict = snapshot.verdict._replace(unchecked=(why, *rest))
            yield dict(status(snapshot._replace(verdict=verdict)))

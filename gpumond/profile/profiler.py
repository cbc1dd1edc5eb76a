"""Records a program's GPUs until it ends, and sums them up."""

import argparse
import dataclasses
import math
import os
import re
import select
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from itertools import chain
from pathlib import Path

from gpumond.daemon import layers
from gpumond.daemon.config import Config
from gpumond.daemon.pipeline import Pipeline
from gpumond.detect.detector import Detector
from gpumond.history.recording.writer import SUFFIX, Recorder
from gpumond.host.procfs import Procfs
from gpumond.model.errors import UserError
from gpumond.model.readings import TIER_SECONDS, Tier
from gpumond.model.snapshot import Driver, Frame, Origin, Snapshot
from gpumond.profile.launch import print_stderr, warn
from gpumond.profile.marks import Marks
from gpumond.profile.scope import Scope
from gpumond.report.merge import summarize_node
from gpumond.report.summary import Summary
from gpumond.report.text import brief
from gpumond.sources.nvml.source import CRASHING_DRIVER, HUNG_DRIVER
from gpumond.wording.text import printable

INTERVAL = 0.2
# The energy counter holds up the program's cudaMalloc, so power is integrated instead.
TIERS = TIER_SECONDS | {Tier.ACTIVITY: 2.0, Tier.ENERGY: math.inf}
FLUSH_SECONDS = 1.0
_START_SECONDS = 4.0
_MAX_COMMAND = 2000


class RecordingFile:
    """It overwrites nothing, and a write error does not stop the run."""

    def __init__(self, output: str, node: str, job: str | None, pid: int) -> None:
        """`output` is a folder, a file, or empty for the current folder."""
        self.path: Path | None = None
        self._file: FileIO | None = None
        try:
            for path in _candidates(output, node, job, pid):
                with suppress(FileExistsError):
                    self._file, self.path = FileIO(path, "x"), path
                    return
        except OSError as error:
            warn(f"cannot write {error.filename}: {error.strerror}; there will be a summary only")

    def write(self, data: bytes) -> None:
        try:
            while data and self._file:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._file = None
            warn(f"cannot write {self.path}: {error.strerror}; the recording ends here")


def _candidates(output: str, node: str, job: str | None, pid: int) -> Iterator[Path]:
    given = Path(output)
    words = [job, node, time.strftime("%Y%m%d-%H%M%S"), str(pid)]
    unique = re.sub(r"[^\w.-]", "_", "-".join(filter(None, words)))
    if output.endswith(os.sep):
        given.mkdir(parents=True, exist_ok=True)
    if given.is_dir():
        folder, stem = given, f"gpumond-{unique}"
    else:
        yield given
        folder, stem = given.parent, f"{given.name.removesuffix(SUFFIX)}-{unique}"
    yield folder / f"{stem}{SUFFIX}"
    # Containers on one host may have the same name and the same pids.
    yield folder / f"{stem}-{os.urandom(8).hex()}{SUFFIX}"


def record(args: argparse.Namespace, launcher: int, exit_pipe: int, phase_file: int | None) -> None:
    """`launcher` is the pid of the program's parent. The rest is as in `launch.Record`."""
    config = _config(args)
    pipeline = Pipeline(config, TIERS)
    try:
        pipeline.recall_pause()
        first = pipeline.first_snapshot(_START_SECONDS)
        origin = Origin(first.node, shlex.join(args.command)[:_MAX_COMMAND], first.source == "demo")
        file = RecordingFile(args.output, first.node, first.frame.allocation.own_job, launcher)
        recorder = Recorder(file.write, origin)
        scope = Scope(launcher, os.environ.get("CUDA_VISIBLE_DEVICES"), Procfs("/proc"))
        marks = Marks(phase_file, launcher, Procfs("/proc"))
        driver = first.driver

        def frames() -> Iterator[Frame]:
            nonlocal driver
            flushed = -math.inf
            for snapshot in chain([first], _snapshots(pipeline, exit_pipe)):
                driver = snapshot.driver
                if snapshot.paused_until is not None:
                    driver = driver._replace(problem="gpumond is paused")
                    pipeline.recall_pause()  # `resume` may have ended it
                frame = marks.label(scope.filter(snapshot.frame))
                recorder.add(frame)
                if frame.time - flushed >= FLUSH_SECONDS:
                    recorder.flush()
                    flushed = frame.time
                yield frame
            recorder.close()

        # The pipeline judges the whole node. A second detector gives what `report` will.
        summary = summarize_node(origin, frames(), Detector(config.detect))
        lines = [f"gpumond on {printable(first.node)}: {_outcome(summary, driver)}"]
        if file.path:
            lines.append(printable(f"For more: gpumond report {shlex.quote(str(file.path))}"))
        print_stderr("\n".join(lines))
    finally:
        pipeline.close()


def _outcome(summary: Summary, driver: Driver) -> str:
    if driver.up:
        return brief(summary)
    problem = driver.problem or HUNG_DRIVER
    unread = printable(f"The GPUs could not be read: {problem}")
    # With no driver the program had no GPU either. With a faulty driver that is unknown.
    unknown = problem in (HUNG_DRIVER, CRASHING_DRIVER) and not summary.gpus
    return unread if unknown else f"{brief(summary)}\n{unread}"


def _config(args: argparse.Namespace) -> Config:
    try:
        config = layers.load(Config, args)
    except UserError as error:
        warn(f"{error}; the defaults are used")
        config = Config()
    return dataclasses.replace(
        config,
        interval=INTERVAL,
        idle_interval=INTERVAL,
        node_name=config.node_name or os.environ.get("SLURMD_NODENAME", ""),
        slurm=dataclasses.replace(config.slurm, jitter=0),
    )


def _snapshots(pipeline: Pipeline, exit_pipe: int) -> Iterator[Snapshot]:
    ended = select.poll()
    ended.register(exit_pipe)
    due = time.monotonic() + INTERVAL
    while not ended.poll(max(0, due - time.monotonic()) * 1000):
        yield pipeline.tick()
        due = max(due + INTERVAL, time.monotonic())

"""Records a program's GPUs until it ends, and sums them up."""

import argparse
import dataclasses
import math
import os
import select
import shlex
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from gpumond.analysis.advice.advisor import advise
from gpumond.analysis.run.summary import Summarizer, Summary
from gpumond.daemon import layers
from gpumond.daemon.config import Config
from gpumond.daemon.pipeline import Pipeline
from gpumond.detect.detector import Detector
from gpumond.history.recording.writer import Recorder
from gpumond.host.procfs import Procfs
from gpumond.host.unlisted import VISIBLE
from gpumond.model.errors import UserError
from gpumond.model.rank import Refusal
from gpumond.model.readings import TIER_SECONDS, Tier
from gpumond.model.snapshot import Origin, Snapshot
from gpumond.model.text import printable
from gpumond.profile.collector import Collector, Traced
from gpumond.profile.files import PRIVATE, SHARED, RecordingFile
from gpumond.profile.hook import Hook
from gpumond.profile.marks import Marks
from gpumond.profile.sampling import Sampling
from gpumond.profile.scope import RunningScope, Scope
from gpumond.profile.stderr import print_stderr, warn
from gpumond.profile.tracing import Tracing
from gpumond.profile.watch import Watch
from gpumond.sources.nvml.source import CRASHING_DRIVER, HUNG_DRIVER
from gpumond.views.report.layout import BRIEF_ITEMS
from gpumond.views.report.text import brief
from gpumond.wording.next_steps import refusal_among
from gpumond.wording.ranks import refused
from gpumond.wording.terminal import paragraph

INTERVAL = 0.2
# The energy counter holds up the program's cudaMalloc, so power is integrated instead.
TIERS = TIER_SECONDS | {Tier.ACTIVITY: 2.0, Tier.ENERGY: math.inf}
FLUSH_SECONDS = 1.0
_START_SECONDS = 4.0
_MAX_COMMAND = 2000
_UNREAD = "The GPUs could not be read: {}"
_UNSURE = (
    "Which GPUs the program uses is not known: NVML gives the host's pids, and other programs may "
    "be on those that it can see. Run this outside the container."
)


def record(
    args: argparse.Namespace,
    launcher: int,
    program: int,
    exit_pipe: int,
    phase_file: int | None,
    tracing: Tracing | None = None,
) -> None:
    """`launcher` is the pid of the program's parent, or its own under --pid.

    The rest is as in `launch.Record`.
    """
    config, procfs = _config(args), Procfs()
    pipeline = Pipeline(config, TIERS, host=False, ports=False)
    hook = Hook(args.on_hang)
    try:
        pipeline.recall_pause()
        first = pipeline.first_snapshot(_START_SECONDS)
        node, demo = first.node, first.source == "demo"
        command = shlex.join(args.command)[:_MAX_COMMAND]
        origin = Origin(node, command, demo, thresholds=layers.numbers_of(config.detect))
        mode = SHARED if args.no_stacks else PRIVATE
        file = RecordingFile(args.output, node, first.frame.allocation.own_job, launcher, mode)
        recorder = Recorder(file.write, origin)
        kind = Scope if args.pid is None else RunningScope
        scope = kind(launcher, os.environ.get(VISIBLE), procfs, demo)
        marks = Marks(phase_file, launcher, procfs)
        sampling = Sampling(program, procfs, stacks=not args.no_stacks)
        watch = Watch(sampling, node, file.path)
        # The pipeline judges the whole node. A second detector sees only what is recorded,
        # and so gives what `report` will.
        detector, summarizer = Detector(config.detect), Summarizer(origin)
        collector = Collector(tracing, file.path, node) if tracing else None
        sampling.start()
        flushed = -math.inf
        for snapshot in chain([first], _snapshots(pipeline, exit_pipe)):
            if snapshot.paused_until is not None:
                pipeline.recall_pause()  # `resume` may have ended it
            frame = watch.with_ranks(marks.label(scope.filter(snapshot.frame)))
            if collector:
                collector.see(frame)
            outage = _outage(snapshot) or (_UNSURE if scope.is_unsure else None)
            frame = recorder.add(frame, outage)
            summarizer.add_frame(frame)
            if (verdict := detector.step(frame)).buckets:
                summarizer.add_verdict(frame.time, verdict)
                watch.see(verdict)
            if (hang := watch.due_hang()) or frame.time - flushed >= FLUSH_SECONDS:
                recorder.flush()
                flushed = frame.time
            if hang:
                watch.sound_alarm(hang, hook)
            hook.reap()
        recorder.close()
        summarizer.add_verdict(frame.time, detector.finish())
        traced = collector.finish() if collector else Traced()
        summary = summarizer.result()._replace(unseen=(outage,) if outage else ())
        _sum_up(summary, snapshot, watch.refusal, traced, file.path)
        hook.finish()
    finally:
        if tracing:
            tracing.remove()  # the launcher cannot if it is to die of a signal
        pipeline.close()


def _sum_up(
    summary: Summary, last: Snapshot, refusal: Refusal | None, traced: Traced, path: Path | None
) -> None:
    lines = [f"gpumond on {printable(last.node)}: {brief(summary, traced.summary)}"]
    if not last.driver.up and not summary.unseen:
        lines.append(printable(_UNREAD.format(last.driver.problem)))
    shown = advise(summary, traced.summary)[:BRIEF_ITEMS] if refusal else []
    if refusal and not any(refusal_among(advice.processes) for advice in shown):
        lines.append(paragraph(refused(refusal)))
    lines += [paragraph(printable(line)) for line in traced.lines]
    if path:
        lines.append(printable(f"For more: gpumond report {shlex.quote(str(path))}"))
    print_stderr("\n".join(lines))


def _outage(snapshot: Snapshot) -> str | None:
    """With no driver, the program has no GPU either. In an outage, it may be using one unseen."""
    if snapshot.paused_until is not None:
        return _UNREAD.format("gpumond is paused")
    problem = snapshot.driver.problem or HUNG_DRIVER
    if not snapshot.driver.up and problem in (HUNG_DRIVER, CRASHING_DRIVER):
        return _UNREAD.format(problem)
    return None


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

"""Watches the ranks. At a hang it saves their stacks, says so, and runs the --on-hang command."""

import math
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpumond.detect.ranks.history import RankHistory
from gpumond.model.finding import HELD_UP, Finding, Verdict
from gpumond.model.rank import RankSample, Refusal, TaskSample
from gpumond.model.snapshot import Frame
from gpumond.model.text import printable
from gpumond.profile.files import save_stacks
from gpumond.profile.hook import Hook
from gpumond.profile.sampling import HANG_SECONDS, Sampling
from gpumond.profile.stderr import print_stderr
from gpumond.wording.findings import finding_json
from gpumond.wording.ranks import refused
from gpumond.wording.terminal import describe_finding

HEADER = "gpumond-stacks 1"
_PATIENCE = HANG_SECONDS + 5  # a read of /proc can block for as long as the rank hangs


class Watch:
    """It runs in the polling loop, which never waits for the sampling thread."""

    def __init__(self, sampling: Sampling, node: str, recording: Path | None) -> None:
        self._sampling, self._node, self._recording = sampling, node, recording
        self._history = RankHistory()
        self._alarms = 0
        self._last_raised = -math.inf  # when the latest hang was raised
        self._hang: Finding | None = None  # that waits for its stacks
        self._deadline = math.inf
        self._whole: tuple[RankSample, ...] = ()
        self._stacked = False
        self.refusal: Refusal | None = None  # why there was never a stack, if the user can fix that

    def with_ranks(self, frame: Frame) -> Frame:
        self._sampling.frame = frame
        samples, whole = self._sampling.take()
        self._history.add(frame.time, samples)
        if whole and self._hang:
            self._whole, self._deadline = samples, 0
        for sample in samples:
            if sample.main.stack:
                self._stacked, self.refusal = True, None
            elif sample.main.refusal in ("yama", "permission", "no_py_spy") and not self._stacked:
                self.refusal = sample.main.refusal
        return frame._replace(ranks=samples)

    def see(self, verdict: Verdict) -> None:
        self._sampling.suspects = _suspects(verdict)
        for finding in verdict.findings:
            if finding.kind == "hang" and finding.raised > self._last_raised and not self._hang:
                self._hang, self._last_raised = finding, finding.raised
                self._deadline = time.monotonic() + _PATIENCE
                self._sampling.ask_for_all()

    def due_hang(self) -> Finding | None:
        """The hang to sound the alarm for, once its stacks have come or are overdue."""
        return self._hang if time.monotonic() >= self._deadline else None

    def sound_alarm(self, due: Finding, hook: Hook) -> None:
        """The stacks come first, since whoever reads the message may end the job."""
        samples, self._whole, self._hang = self._whole, (), None
        self._alarms += 1
        hang = self._history.explain(due._replace(processes=()))
        ranks = hang.processes or self._history.diagnose(hang.start) or due.processes
        hang = hang._replace(processes=ranks)
        text = describe_finding(finding_json(hang, self._node))
        lines, path = [f"gpumond on {printable(self._node)}: The job hangs.", text], None
        if any(task.stack for sample in samples for task in (sample.main, *sample.loaders)):
            path = save_stacks(self._recording, self._alarms, self._file(text, samples))
        if path:
            lines.append(printable(f"  Every rank's stack: {shlex.quote(str(path))}"))
        print_stderr("\n".join(lines))
        hook.run(self._facts(hang, path))

    def _facts(self, hang: Finding, stacks: Path | None) -> dict[str, str]:
        suspects = [one for one in hang.processes if one.suspect]
        facts = {
            "PID": self._sampling.program,
            "JOB_ID": self._sampling.frame.allocation.own_job,
            "NODE": self._node,
            "NUMBER": self._alarms,
            "SECONDS": round(hang.raised - hang.start),
            "RANKS": " ".join(str(one.rank) for one in suspects if one.rank is not None),
            "RANK_PIDS": " ".join(str(one.pid) for one in suspects),
            "CAUSE": next((one.cause for one in suspects if one.cause), None),
            "STACKS": stacks and stacks.absolute(),
            "RECORDING": self._recording and self._recording.absolute(),
        }
        return {f"GPUMOND_HANG_{k}": "" if v is None else str(v) for k, v in facts.items()}

    def _file(self, finding: str, samples: Sequence[RankSample]) -> str:
        when = time.strftime("%Y-%m-%d %H:%M:%S %Z")
        parts = [f"{HEADER}\n{printable(self._node)}, {when}\n{finding}"]
        for sample in sorted(samples, key=lambda one: (one.rank is None, one.rank)):
            name = "Process" if sample.rank is None else f"Rank {sample.rank}"
            parts.append("\n".join(_stack(name, sample.main)))
            parts += ["\n".join(_stack(f"{name}'s loader", task)) for task in sample.loaders]
        return "\n\n".join(parts) + "\n"


def _stack(name: str, task: TaskSample) -> Iterator[str]:
    yield f"{name}, pid {task.pid}, {task.state}"
    for call in task.stack or ():
        yield printable(f"  {call.function}, {call.file}:{call.line}")
    if task.refusal:
        yield f"  {refused(task.refusal)}"
    for thread in task.threads:
        yield printable(f"  Thread {thread.name}")
        yield from (printable(f"    {c.function}, {c.file}:{c.line}") for c in thread.stack)


def _suspects(verdict: Verdict) -> set[str]:
    """The findings' suspects, or before there are any, the GPUs that the others wait for."""
    held_up = [finding for finding in verdict.findings if finding.kind in HELD_UP]
    named = {card.key for finding in held_up for card in finding.suspects}
    named |= {p.gpu.key for f in held_up for p in f.processes if p.suspect and p.gpu}
    if named or "waiting" not in verdict.states.values():
        return named
    return {key for key, state in verdict.states.items() if state != "waiting"}

"""Acts on a hang while the ranks still live: saves their stacks, says so, and runs the hook."""

import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpumond.model.finding import Finding
from gpumond.model.rank import RankSample, TaskSample
from gpumond.model.text import printable
from gpumond.profile.files import save_stacks
from gpumond.profile.hook import Hook
from gpumond.profile.stderr import print_stderr
from gpumond.wording.findings import finding_json
from gpumond.wording.ranks import refused
from gpumond.wording.terminal import describe_finding

HEADER = "gpumond-stacks 1"


class Alarm:
    def __init__(self, node: str, program: int, recording: Path | None, hook: Hook | None) -> None:
        self._node, self._program, self._recording, self._hook = node, program, recording, hook
        self._count = 0

    def sound(self, hang: Finding, samples: Sequence[RankSample], job_id: str | None) -> None:
        """The stacks come first, since whoever reads the message may end the job."""
        self._count += 1
        text = describe_finding(finding_json(hang, self._node))
        lines = [f"gpumond on {printable(self._node)}: The job hangs.", text]
        tasks = [task for sample in samples for task in (sample.main, *sample.loaders)]
        path = None
        if any(task.stack for task in tasks):
            path = save_stacks(self._recording, self._count, self._file(text, samples))
        if path:
            lines.append(printable(f"  Every rank's stack: {shlex.quote(str(path))}"))
        print_stderr("\n".join(lines))
        if self._hook:
            self._hook.run(self._facts(hang, path, job_id))

    def _facts(self, hang: Finding, stacks: Path | None, job_id: str | None) -> dict[str, str]:
        suspects = [one for one in hang.processes if one.suspect]
        facts = {
            "PID": self._program,
            "JOB_ID": job_id,
            "NODE": self._node,
            "NUMBER": self._count,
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

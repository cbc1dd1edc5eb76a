"""Saves each traced process's trace beside the recording, and says what was traced."""

import gzip
import json
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gpumond.history.recording import trace_prefix
from gpumond.model.files import open_text
from gpumond.model.snapshot import Frame
from gpumond.profile.files import PRIVATE, create
from gpumond.profile.records import chrome_trace
from gpumond.profile.tracing import NSYS_OUTPUT, Tracing
from gpumond.traces.chrome import Json
from gpumond.traces.formats import read_traces
from gpumond.traces.kernels import TraceSummary

NSYS_SECONDS = 30.0  # from the start; its files grow without limit
MAX_SUMMED_EXPORT = 2**26  # bytes; the job holds its GPUs while they are read, for about 8 s
_POLL_SECONDS = 0.5
_STRETCHES = {
    "steady": "steady work",
    "unsteady": "work that had not settled, so start-up may be in it",
    "phase": "the phase {}",
}
_NOTHING = (
    "No trace: no PyTorch process launched a kernel, or its Python ignored PYTHONPATH. "
    "For CuPy and other programs, install nsys and use --trace-nsys."
)
_ATTACHED = (
    "PyTorch's profiler stayed attached, which slows launches. It is not detached while other "
    "threads are at work, with TEARDOWN_CUPTI=0, or with CUDA graphs before CUDA 12.6."
)


class Traced(NamedTuple):
    summary: TraceSummary | None = None
    lines: tuple[str, ...] = ()


class Collector:
    """It works in a thread as the ranks finish, so that a job that is killed later has traces,
    and a job's end waits only for those that come last."""

    def __init__(self, tracing: Tracing, recording: Path | None, node: str) -> None:
        self._tracing, self._recording, self._node = tracing, recording, node
        self._saved: dict[int, tuple[str, int]] = {}  # by pid, the kind of stretch and its kernels
        self._problems: dict[str, list[str]] = {}  # the processes that had each
        self._seen: set[str] = set()
        self._paths: list[str] = []
        self._paths_read, self._traced = 0, Traced()
        self._ending = threading.Event()
        work = self._stop_nsys if tracing.nsys else self._watch
        self._thread = threading.Thread(target=work, daemon=True)
        self._thread.start()

    def see(self, frame: Frame) -> None:
        """Tells the program of the phase, since a script may have marked it."""
        flag = self._tracing.folder / "phase"
        with suppress(OSError):
            if self._tracing.phase and frame.phase == self._tracing.phase:
                flag.touch()
            else:
                flag.unlink()

    def finish(self) -> Traced:
        self._ending.set()
        self._thread.join()
        lines = [self._keep_export()] if self._tracing.nsys else self._collect_rest()
        self._read()
        return self._traced._replace(lines=(*lines, *self._traced.lines))

    def _collect_rest(self) -> list[str]:
        for state in "done", "kept", "began", "problem":
            self._collect(state)
        lines = []
        for stretch, words in _STRETCHES.items():
            if counts := [kernels for kind, kernels in self._saved.values() if kind == stretch]:
                processes = f"{len(counts)} processes" if len(counts) > 1 else "1 process"
                what = words.format(self._tracing.phase)
                lines.append(f"Traced {sum(counts):,} kernels in {processes}: {what}.")
        for problem, names in self._problems.items():
            lines.append(f"Trace of {', '.join(names)}: {problem}.")
        if any(self._tracing.folder.glob("*.attached")):
            lines.append(_ATTACHED)
        return lines or [_NOTHING]

    def _watch(self) -> None:
        while not self._ending.wait(_POLL_SECONDS):
            self._collect("done")
            self._read()

    def _read(self) -> None:
        if len(self._paths) > self._paths_read:
            self._paths_read = len(self._paths)
            try:
                self._traced = Traced(read_traces(sorted(self._paths)))
            except Exception as error:  # the readings' summary still counts
                self._traced = _left_out(str(error))

    def _collect(self, state: str) -> None:
        for path in sorted(self._tracing.folder.glob(f"*.{state}")):
            if path.stem not in self._seen or state == "problem":
                self._seen.add(path.stem)
                name = f"pid {path.stem}"
                try:
                    facts = json.loads(path.read_bytes())
                    name = name if facts["rank"] is None else f"rank {facts['rank']}"
                    problem = self._save(facts) if "file" in facts else self._why(facts)
                    path.unlink()
                except Exception as error:  # the other ranks' traces, and the summary, still count
                    problem = f"none, as it could not be saved ({error})"
                if problem:
                    self._problems.setdefault(problem, []).append(name)

    def _save(self, facts: Json) -> str | None:
        facts = facts | {"phase": self._tracing.phase}
        with open_text(facts["file"]) as chunks:
            text, kernels, missing = chrome_trace(facts, chunks, self._node)
        Path(facts["file"]).unlink()
        if not kernels:
            return "none, as it launched no kernel in the traced time"
        rank = "" if facts["rank"] is None else f"rank{facts['rank']}-"
        with (
            self._create(f"{rank}{facts['pid']}.json.gz") as file,
            gzip.open(file, "wt", compresslevel=3) as compressed,
        ):
            compressed.writelines(text)
        self._saved[facts["pid"]] = facts["stretch"], kernels
        if facts["dropped"]:
            return "some records were lost, as they came too fast"
        return f"it lacks the kernels of {missing:,} launches" if missing else None

    def _why(self, facts: Json) -> str:
        reason = facts.get("problem", "it was killed or is still running")
        return f"{'cut short' if facts['pid'] in self._saved else 'none'}, as {reason}"

    @contextmanager
    def _create(self, ending: str) -> Iterator[BinaryIO]:
        if not self._recording:
            raise OSError("there is no recording")
        path = trace_prefix(self._recording) + ending
        with BufferedWriter(create(Path(path), PRIVATE)) as file:
            yield file
        self._paths.append(path)

    def _stop_nsys(self) -> None:
        if not self._ending.wait(NSYS_SECONDS):
            command = [str(self._tracing.nsys), "stop", f"--session={self._tracing.folder.name}"]
            with suppress(OSError):
                subprocess.run(command, capture_output=True, check=False)

    def _keep_export(self) -> str:
        export = self._tracing.folder / f"{NSYS_OUTPUT}.sqlite"
        if not export.exists():
            return "No trace: nsys left no SQLite export."
        try:
            with export.open("rb") as source, self._create(export.name) as target:
                shutil.copyfileobj(source, target)
        except OSError as error:
            return f"No trace: the export of nsys could not be saved ({error})."
        if export.stat().st_size > MAX_SUMMED_EXPORT:
            self._paths, self._traced = [], _left_out("they would take long to read")
        return f"Traced with nsys, for at most {NSYS_SECONDS:g} s from the start."


def _left_out(why: str) -> Traced:
    return Traced(lines=(f"The summary leaves the traces out: {why}.",))

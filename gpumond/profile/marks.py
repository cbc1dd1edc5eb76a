"""Gives each GPU the phase that its process, or the nearest of that one's ancestors, has marked."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpumond import phases
from gpumond.host.procfs import Procfs, Stat, entries, read_bytes
from gpumond.model.gpu import Gpu
from gpumond.model.snapshot import Frame

_MAX_FILE = 1024  # bytes: a name, a time and the deepest lineage


class _Mark(NamedTuple):
    time: int
    name: str  # empty once the phase has ended
    owner: int
    scripted: bool
    path: str


class Marks:
    """`launcher` is the pid of the program's parent, and `file` the shared phase file."""

    def __init__(self, file: int | None, launcher: int, procfs: Procfs) -> None:
        self._file, self._launcher, self._procfs = file, launcher, procfs
        self._folder = ""
        if file is not None:
            with suppress(OSError):
                self._folder = phases.folder(os.environ[phases.VARIABLE])
        self._lineages: dict[int, list[int]] = {}
        self._applied: dict[str, _Mark] = {}  # scripts' marks that have held for a GPU, by path

    def label(self, frame: Frame) -> Frame:
        """Sets `gpu_phases`, and as the run's `phase` the one that most GPUs are in."""
        if self._file is None:
            return frame
        shared = phases.current(os.pread(self._file, len(phases.BLANK), 0))
        marks = self._read()
        by_owner = {mark.owner: mark for mark in marks if mark.name}
        own = {}
        for key, lineage in self._placed(frame.gpus, {mark.owner for mark in marks}):
            mark = next((by_owner[pid] for pid in lineage if pid in by_owner), None)
            self._applied |= {m.path: m for m in marks if m.scripted and m.owner in lineage}
            if not mark and self._launcher not in lineage:  # as a task that srun has started
                mark = next((each for each in reversed(marks) if each.scripted), None)
            own[key] = _name(mark, shared)
        if own:
            phase = Counter(own.values()).most_common(1)[0][0]
        else:
            phase = _name(self._latest(marks), shared)
        return frame._replace(phase=phase or None, gpu_phases=own)

    def _placed(self, gpus: tuple[Gpu, ...], markers: set[int]) -> Iterator[tuple[str, list[int]]]:
        """Each GPU on which a process of the program is known, and that one's lineage."""
        spread = Counter(process.pid for gpu in gpus for process in gpu.processes or ())
        self._lineages = {
            pid: self._lineages.get(pid) or [task.pid for task in self._procfs.lineage(pid)]
            for pid in spread
        }
        related = {self._launcher, *markers}
        for gpu in gpus:
            # Ranks leave stray contexts on each other's GPUs, and a loader may decode on one.
            ranked = [
                (-(process.memory_bytes or 0), spread[process.pid], len(lineage), lineage)
                for process in gpu.processes or ()
                if related.intersection(lineage := self._lineages[process.pid])
                and self._living(process.pid)
            ]
            if ranked:
                yield gpu.card.key, min(ranked)[-1]

    def _latest(self, marks: list[_Mark]) -> _Mark | None:
        """For when no GPU's process is known. A fork of a process that marks is its worker."""
        programs = {mark.owner for mark in marks if not mark.scripted}
        for mark in reversed(marks):
            process = mark.name and self._living(mark.owner)
            if process and not (process.forked and process.parent in programs):
                return mark
        return None

    def _read(self) -> list[_Mark]:
        """The marks that hold, oldest first. The files of the others are removed."""
        found: list[tuple[_Mark, bool]] = []
        for entry in entries(self._folder) or ():
            with suppress(ValueError):
                name, time, callers = phases.parse_own(read_bytes(entry.path, _MAX_FILE) or b"")
                pids = callers or (int(entry.name),)
                mark = _Mark(time, name, pids[0], bool(callers), entry.path)
                if owner := self._owner_now(mark, pids):
                    found.append((mark._replace(owner=owner), owner != mark.owner))
                else:
                    self._remove(mark)
        found.sort()
        latest = {(mark.owner, mark.scripted): mark for mark, _ in found}
        for mark, inherited in found:
            if inherited and mark is not latest[mark.owner, mark.scripted]:
                self._remove(mark)
        return sorted(latest.values())

    def _owner_now(self, mark: _Mark, pids: tuple[int, ...]) -> int | None:
        """A mark ends with its process, but under `uv run gpumond phase` that exits at once.

        So a script's mark that has not yet applied to any GPU passes to the nearest living caller.
        """
        applied = self._applied.get(mark.path)
        candidates = (applied.owner,) if applied and applied.time == mark.time else pids
        return next(filter(self._living, candidates), None)

    def _remove(self, mark: _Mark) -> None:
        self._applied.pop(mark.path, None)
        with suppress(OSError):
            Path(mark.path).unlink()

    def _living(self, pid: int) -> Stat | None:
        stat = self._procfs.process_stat(pid)
        return None if not stat or stat.has_exited else stat


def _name(mark: _Mark | None, shared: str | None) -> str:
    """A script's mark clears the shared file, so what is in there has come later."""
    if mark and not (mark.scripted and shared):
        return mark.name
    return shared or ""

"""Marks as the real functions write them, read against a made-up /proc."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest

import gpumond
from gpumond import phases
from gpumond.host.procfs import Procfs
from gpumond.model.gpu import Card, Gpu, Process
from gpumond.model.snapshot import Frame
from gpumond.profile.marks import Marks

INIT, LAUNCHER, SCRIPT, TORCHRUN, RANKS, LOADER, OTHER = 1, 10, 11, 12, (20, 21, 22), 30, 40


class Run:
    def __init__(self, folder, file, blocks):
        self.proc, self.file, self._blocks = folder / "proc", file, blocks
        self.marks = Marks(file, LAUNCHER, Procfs(str(self.proc)))
        for pid, parent in (INIT, 0), (LAUNCHER, INIT), (SCRIPT, LAUNCHER), (TORCHRUN, SCRIPT):
            self.start(pid, parent)
        for rank in RANKS:
            self.start(rank, TORCHRUN)
        self.start(LOADER, RANKS[0], forked=True)

    def start(self, pid, parent, forked=False, state="S"):
        (folder := self.proc / str(pid)).mkdir(parents=True, exist_ok=True)
        (folder / "stat").write_text(
            f"{pid} (a) b) {state} {parent} 0 0 0 0 {0x40 * forked}" + " 0" * 13
        )
        (folder / "status").write_text(f"Name:\ta\nState:\t{state}\nPPid:\t{parent}\nUid:\t0\n")

    def end(self, pid):
        shutil.rmtree(self.proc / str(pid))

    def enter(self, pid, name):
        """Returns the function that leaves the phase."""
        block = self._blocks.enter_context(ExitStack())
        with patch("os.getpid", lambda: pid):
            block.enter_context(gpumond.phase(name))
        return patch("os.getpid", lambda: pid)(block.close)

    def mark(self, pid, name):
        phases.mark(name, tuple(task.pid for task in Procfs(str(self.proc)).lineage(pid)))

    def shared_file_gets(self, name):
        os.pwrite(self.file, name.encode().ljust(128, b"\0"), 256)

    def frame(self, *pids):
        """For each GPU a pid, or the memory of several by pid."""
        uses = [each if isinstance(each, dict) else {each: 1} for each in pids or RANKS]
        gpus = (
            Gpu(Card(n), {}, 0, processes=tuple(Process(p, memory_bytes=m) for p, m in use.items()))
            for n, use in enumerate(uses)
        )
        return self.marks.label(Frame(0, tuple(gpus)))

    def phases(self, *pids):
        frame = self.frame(*pids)
        return [frame.gpu_phases.get(gpu.card.key) for gpu in frame.gpus]


@pytest.fixture
def run(tmp_path, monkeypatch):
    (shared := tmp_path / "phases").write_bytes(phases.BLANK)
    monkeypatch.setenv(phases.VARIABLE, str(shared))
    Path(phases.folder(str(shared))).mkdir()
    with shared.open("r+b") as file, ExitStack() as blocks:
        yield Run(tmp_path, file.fileno(), blocks)


def files():
    return sorted(path.name for path in Path(phases.folder(os.environ[phases.VARIABLE])).iterdir())


def test_a_mark_is_its_own_gpus_and_the_run_is_where_most_are(run):
    run.enter(RANKS[2], "logging")
    assert (run.phases(), run.frame().phase) == (["", "", "logging"], None)
    run.enter(RANKS[0], "backward"), run.enter(RANKS[1], "backward")
    run.enter(RANKS[2], "flush")()
    assert (run.phases(), run.frame().phase) == (["backward", "backward", "logging"], "backward")


def test_the_nearest_ancestors_mark_holds_where_a_rank_has_none(run):
    leave = run.enter(RANKS[1], "step")
    run.mark(SCRIPT, "job")
    assert run.phases() == ["job", "step", "job"]
    run.enter(TORCHRUN, "trial")
    leave()
    assert run.phases() == ["trial"] * 3


def test_a_script_that_a_rank_calls_marks_for_that_rank(run):
    run.enter(RANKS[0], "train")
    run.mark(RANKS[0], "save")
    assert run.phases() == ["save", "", ""]
    run.mark(RANKS[0], "")
    assert run.phases() == ["train", "", ""]


def test_a_loaders_marks_take_over_no_gpu(run):
    leave = run.enter(RANKS[0], "train")
    run.enter(LOADER, "decode")
    assert run.phases() == ["train", "", ""]
    assert run.phases({LOADER: 1, RANKS[0]: 1}) == ["train"]
    assert run.frame({}).phase == "train"
    leave()
    assert (run.phases(), run.frame().phase, run.frame({}).phase) == ([""] * 3, None, None)


def test_a_fork_does_not_keep_the_phase_that_its_parent_has_left(run):
    leave = run.enter(TORCHRUN, "setup")
    run.enter(RANKS[0], "step")()
    leave()
    assert run.phases() == [""] * 3


@pytest.mark.parametrize("memory", [None, 9])
def test_a_stray_context_does_not_take_over_a_gpu(run, memory):
    run.enter(RANKS[0], "stray"), run.enter(RANKS[1], "own")
    assert run.phases(RANKS[0], {RANKS[0]: memory and 1, RANKS[1]: memory}) == ["stray", "own"]


def test_marks_go_with_their_processes(run):
    run.mark(SCRIPT, "job")
    run.enter(RANKS[0], "killed"), run.enter(RANKS[1], "unreaped")
    run.end(RANKS[0])
    run.start(RANKS[1], TORCHRUN, state="Z")
    assert (run.phases(), run.frame({}).phase) == ([None, None, "job"], "job")
    assert files() == [f"script-{SCRIPT}"]


def test_a_wrappers_mark_passes_to_its_caller_but_a_tasks_mark_ends(run):
    for name in "load", "train":
        run.start(wrapper := OTHER + len(name), SCRIPT)
        run.mark(wrapper, name)
        run.end(wrapper)
        assert run.phases() == [name] * 3
    run.mark(RANKS[0], "task")
    assert run.phases() == ["task", "train", "train"]
    run.end(RANKS[0])
    assert (run.phases(), len(files())) == ([None, "train", "train"], 1)


def test_a_task_that_srun_started_is_in_the_scripts_phase(run):
    run.start(OTHER, INIT)
    run.mark(SCRIPT, "job")
    assert (run.phases(OTHER), run.frame(OTHER).phase) == ([None], "job")
    leave = run.enter(OTHER, "step")
    assert run.phases(OTHER) == ["step"]
    leave()
    assert run.phases(OTHER) == ["job"]


def test_with_no_process_known_the_latest_mark_counts(run):
    run.enter(RANKS[1], "first"), run.enter(RANKS[0], "second")
    frame = run.frame(999_999)
    assert (frame.phase, frame.gpu_phases) == ("second", {})


def test_marks_in_the_shared_file_hold_for_all_gpus_until_a_script_marks(run):
    run.mark(SCRIPT, "job")
    run.shared_file_gets("old")
    run.enter(RANKS[2], "new")
    assert run.phases() == ["old", "old", "new"]
    run.mark(SCRIPT, "next")
    assert run.phases() == ["next", "next", "new"]


def test_a_file_that_is_not_a_mark_is_passed_over(run):
    folder = Path(phases.folder(os.environ[phases.VARIABLE]))
    (folder / str(RANKS[0])).touch()
    (folder / "notes").write_bytes(bytes(128) + b"1\n")
    assert run.phases() == [""] * 3

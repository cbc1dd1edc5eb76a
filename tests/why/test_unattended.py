"""The stack unit's checks and files. tests/system/test_vm.py runs the unit itself."""

import os
from pathlib import Path

import pytest

from gpumond.cli.main import main
from gpumond.host.own_files import is_private
from gpumond.host.procfs import Identity, Procfs
from gpumond.jobs.scheduler import local_scheduler
from gpumond.jobs.settings import JobSettings
from gpumond.stacks import epilog, saved, unattended
from gpumond.stacks.saved import Saved
from gpumond.stacks.unattended import identity_in_job
from tests.support.slurm_node import LAYOUTS, Node

ME = os.geteuid()
USER = ME or 61001
STACKS = Saved(200.0, "rank 2: barrier, train.py:28", private=True)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "FOLDER", tmp_path / "stacks")
    saved.FOLDER.mkdir()
    return saved.FOLDER


def job(job_id="7", raised=100.0, end=None, kind="hang", source="scontrol"):
    return {
        "job_id": job_id,
        "attributed_by": source,
        "end": end,
        "findings": [{"kind": kind, "raised": raised, "end": end}],
    }


def status(*jobs):
    return {"source": "nvml", "node": "gpu001", "gpus": [], "jobs": list(jobs)}


def identity(tmp_path, monkeypatch, layout="v2", job_id="7", uids=(USER,) * 4, shown_as=USER):
    node = Node(tmp_path, monkeypatch).install_slurm()
    node.layout = layout
    pid = node.start(7)
    file = node.proc / f"{pid}/status"
    ids = "\t".join(map(str, uids)) + "\nGid:\t100\t100\t100\t100\nGroups:\t4 100 "
    file.write_text(file.read_text().replace("61001\t0", ids))
    os.chown(file, shown_as, -1)
    slurm = local_scheduler(JobSettings(slurm=node.settings()))
    return identity_in_job(pid, job_id, Procfs(str(node.proc)), slurm)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_process_of_the_job_is_read_as_its_own_user(tmp_path, monkeypatch, layout):
    assert identity(tmp_path, monkeypatch, layout) == Identity(USER, 100, (4, 100))


@pytest.mark.parametrize(
    "case",
    [
        {"job_id": "8"},
        {"uids": (USER + 1, USER, USER, USER)},  # setuid
        {"uids": (USER + 1,) * 4},  # undumpable
        {"uids": (0,) * 4, "shown_as": ME},
    ],
)
def test_no_other_process_is_read(tmp_path, monkeypatch, case):
    assert identity(tmp_path, monkeypatch, **case) is None


def test_each_hang_is_taken_once_and_forgotten_with_its_job(monkeypatch, folder):
    def run(*jobs):
        taken = []
        monkeypatch.setattr(unattended, "tell_daemon", lambda *_: status(*jobs))
        monkeypatch.setattr(unattended, "_take", lambda i, _: taken.append(i) or (STACKS, None))
        unattended.save_hung_jobs(None)
        return taken, [path.name for path in folder.iterdir()]

    others = job("pid-5", source="launcher"), job("9", kind="straggler"), job("10", end=150.0)
    assert run(job(), *others) == (["7"], ["7.json"])
    assert run(job()) == ([], ["7.json"])
    assert run(job(raised=300.0)) == (["7"], ["7.json"])
    assert run(job(end=400.0)) == ([], ["7.json"])  # its epilog has yet to run
    assert run(job("../8")) == (["../8"], ["..%2F8.json"])  # no id leads out of the folder
    assert run() == ([], [])


def test_a_pid_that_the_daemon_wrongly_names_starts_no_reader(monkeypatch):
    told = status(job("123456789"))
    process = {"pid": os.getpid(), "job_id": "123456789", "memory_bytes": None}
    told["gpus"] = [{"index": 0, "processes": [process]}]
    monkeypatch.setattr(unattended, "tell_daemon", lambda *_: told)
    unattended.save_hung_jobs(None)
    result = saved.stacks_of(told, "123456789")
    assert "had no process of this job" in result.text and not result.private


def test_a_summary_has_the_stacks_or_the_reason(folder):
    def text(**details):
        return " ".join(saved.stacks_of(status(job(**details)), "7").text.split())

    assert saved.stacks_of(status(job(kind="straggler")), "7") is None
    assert "has not taken them yet" in text()
    saved.store("7", STACKS._replace(text="train\x1b[2J.py:28"), None)
    assert text() == r"train\x1b[2J.py:28"
    assert "has not taken them yet" in text(raised=300.0)  # they are of an earlier hang
    (folder / "7.json").write_text('{"version": 2, "time": 200.0, "text": "", "private": true}')
    assert "version 1" in text()
    (folder / "7.json").unlink()
    folder.rmdir()
    assert "gpumond-stacks.path is not enabled" in text()


def test_the_first_version_of_the_file_opens(folder):
    (folder / "7.json").write_text('{"version": 1, "time": 2.0, "text": "a", "private": true}')
    assert saved.load("7") == Saved(2.0, "a", True)


def test_only_the_unit_runs_the_command(capsys):
    assert main(["stacks"]) == 2 and "gpumond why" in capsys.readouterr().err


def test_a_file_is_private_by_its_mode_or_its_folders(tmp_path):
    tmp_path.chmod(0o700)
    (file := tmp_path / "out").touch()
    file.chmod(0o644)
    assert is_private(file)
    (tmp_path / "elsewhere").hardlink_to(file)
    assert not is_private(file)
    file.chmod(0o600)
    assert is_private(file)
    assert not is_private(Path("/etc/passwd"))


@pytest.fixture
def run_epilog(tmp_path, monkeypatch):
    """Returns the output, which others can read."""

    def run(nodes="gpu001"):
        (output := tmp_path / "out").touch()
        variables = {"JOB_ID": "7", "JOB_UID": str(ME), "JOB_NODELIST": nodes}
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", value)
        monkeypatch.setenv("SLURMD_NODENAME", "gpu001")
        monkeypatch.setattr(epilog, "_final_status", lambda *_: status(job()))
        monkeypatch.setattr("gpumond.jobs.epilog.batch_job", lambda *_: {"StdOut": "out"})
        monkeypatch.setattr("gpumond.jobs.epilog.output_paths", lambda *_: [str(output)])
        monkeypatch.setattr(epilog, "job_summary", lambda *_: "summary")
        monkeypatch.setattr(epilog, "is_private", lambda _: False)
        saved.store("7", STACKS, None)
        assert main(["epilog"]) == 0
        return " ".join(output.read_text().split())

    return run


def test_a_further_node_adds_only_its_stacks(run_epilog, tmp_path):
    beside = tmp_path / "gpumond-stacks-7.txt"
    assert run_epilog("gpu[000-001]") == ""
    assert beside.read_text() == f"gpu001:\n{STACKS.text}\n" and not beside.stat().st_mode & 0o077
    output = run_epilog("gpu[001-002]")
    assert "Other nodes add" in output and "train.py" not in output
    assert beside.read_text().count(STACKS.text) == 2


@pytest.mark.parametrize("is_link", [False, True])
def test_stacks_go_to_no_file_that_others_can_read(run_epilog, tmp_path, is_link):
    beside = tmp_path / "gpumond-stacks-7.txt"
    target = tmp_path / "target" if is_link else beside
    target.touch()
    target.chmod(0o600 if is_link else 0o644)
    if is_link:
        beside.symlink_to(target)
    output = run_epilog()
    assert "cannot be written" in output and "train.py" not in output + target.read_text()


@pytest.mark.parametrize(("nodes", "more"), [("gpu001", "history"), ("gpu[001-002]", "all nodes")])
def test_the_summary_says_that_it_covers_one_node(run_epilog, nodes, more):
    [line] = [line for line in run_epilog(nodes).splitlines() if "covers one node" in line]
    assert "gpu001" in line and more in line and "`gpumond job 7`" in line

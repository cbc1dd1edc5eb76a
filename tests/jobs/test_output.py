"""The patterns of releases that tests/system/test_slurm.py cannot run."""

import pytest

from gpumond.cli.main import main
from gpumond.jobs.slurm.output import output_paths

JOB = {
    "JobID": "42", "BatchHost": "gpu001", "ArrayJobID": "40", "ArrayTaskID": "13",
    "RestartCnt": "2", "UserName": "ann", "Name": "50%j", "WorkDir": "/w%j",
}  # fmt: skip


@pytest.mark.parametrize(
    ("pattern", "path"),
    [
        ("%b-%3r-%S", "/w%j/3-001-s5K1"),
        ("%b-%r", "/w%j/3-%r"),
        ("/o/%99j%5x%z%%a", "/o/000000004250%j%z%a"),
        ("%N", "/w%j/gpu001"),
        ("a\\%j", "/w%j/a%j"),
        ("/w%j/slurm-%A_%a.out", "/w%j/slurm-40_13.out"),
    ],
)
def test_patterns(pattern, path):
    environment = {"SLURM_JOB_RESTART_COUNT": "1", "SLURM_JOB_SLUID": "s5K1"}
    assert path in output_paths(JOB | {"StdOut": pattern}, environment)


def test_the_command_refuses_to_run_as_anyone_but_the_jobs_user(monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setenv("SLURM_JOB_UID", "61001")
    assert main(["epilog"]) == 2
    assert "as the job's user" in capsys.readouterr().err

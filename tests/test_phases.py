"""Marks of a process that finds only the shared file, as in a container."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpumond
from gpumond import phases
from gpumond.cli.main import main


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("phases") / "file"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(phases.VARIABLE, str(path))
        yield path


@pytest.fixture
def now(file):
    file.write_bytes(phases.BLANK)
    return lambda: phases.current(file.read_bytes())


def test_phases_nest_on_top_of_a_scripts_mark(now):
    assert now() is None
    main(["phase", "job"])
    with gpumond.phase("train"):
        with pytest.raises(KeyError), gpumond.phase("eval"):
            assert now() == "eval"
            raise KeyError
        assert now() == "train"
    assert now() == "job"
    main(["phase", ""])
    assert now() is None


def test_a_decorator_marks_each_call(now):
    @gpumond.phase("step")
    def step():
        return now()

    assert (now(), step(), step(), now(), step.__name__) == (None, "step", "step", None, "step")


def test_a_late_rank_does_not_end_the_phase_that_another_has_begun(now):
    script = (
        "import gpumond; inside = gpumond.phase('eval'); inside.__enter__(); import os; os._exit(0)"
    )
    with gpumond.phase("train"):
        subprocess.run([sys.executable, "-c", script], check=True)
    assert now() == "eval"


@pytest.mark.parametrize("content", [None, b"someone's data"])
def test_only_a_profilers_file_is_written(tmp_path, monkeypatch, content):
    path = tmp_path / "other"
    if content:
        path.write_bytes(content)
    monkeypatch.setenv(phases.VARIABLE, str(path))
    with gpumond.phase("train"):
        assert (path.read_bytes() if path.exists() else None) == content


def test_with_no_profiler_it_does_nothing_and_imports_little():
    script = """if True:
        import contextlib, collections.abc, os, sys, time
        before = {*sys.modules}
        import gpumond
        with gpumond.phase("train"):
            print(sorted({*sys.modules} - before))"""
    output = subprocess.check_output([sys.executable, "-c", script], env={}, text=True)
    assert output == "['gpumond', 'gpumond.phases']\n"


@given(st.text(st.characters(codec="utf-8", min_codepoint=1), min_size=1, max_size=200))
def test_any_name_arrives_whole_or_cut_to_128_bytes(file, name):
    file.write_bytes(phases.BLANK)
    phases.mark(name)
    assert phases.current(file.read_bytes()) == name.encode()[:128].decode(errors="ignore")

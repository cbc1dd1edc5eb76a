import json
import shutil

import pytest

from gpumond.analysis.run.summary import Summarizer
from gpumond.cli.main import main
from gpumond.model.snapshot import Origin
from gpumond.views.report.text import brief
from tests.support.runs import frames, play, record, source, summary_of
from tests.support.traces import BF16, PAGEABLE, event, write_trace

STARVED = play("gpt-stalled-3", 15)


@pytest.fixture
def recording(tmp_path):
    run = frames(STARVED, phases=[("train\x1b[2J", 0)])
    return record(tmp_path / "run.jsonl.gz", Origin("n1\n", "train.py", simulated=True), run)


@pytest.fixture
def log(tmp_path):
    rows = [f"2025/03/01 10:00:{second:02}.000, 0, 40 %, 360.00 W" for second in range(11)]
    path = tmp_path / "log.csv"
    path.write_text("\n".join(["timestamp, index, utilization.gpu [%], power.draw [W]", *rows, ""]))
    return path


def report(capsys, *words, code=0):
    assert main(["report", *map(str, words)]) == code
    printed = capsys.readouterr()
    return printed.err if code else printed.out


def test_text_is_marked_starts_with_the_verdict_and_cannot_steer_a_terminal(capsys, recording):
    lines = report(capsys, recording).split("\n")
    assert lines[0].startswith("Simulated")
    assert lines[1] == "The GPUs are often idle."
    assert lines[-2].startswith(r"train\x1b[2J  0 ")
    assert all(line.isprintable() for line in lines)


def test_json_of_a_log(capsys, log):
    result = json.loads(report(capsys, log, "--json"))
    (gpu,) = result["gpus"]
    assert (result["schema_version"], result["simulated"]) == (1, False)
    figures = [gpu[name] for name in ("working_seconds", "idle_seconds", "energy_joules")]
    assert figures == pytest.approx([4, 6, 3600])
    assert gpu["peak_memory_bytes"] is None


def test_a_copy_of_a_log_counts_once(capsys, log):
    copy = shutil.copy(log, log.with_name("copy.csv"))
    assert report(capsys, log, copy, log, "--json") == report(capsys, log, "--json")


def test_a_trace_alone_gives_tables_and_advice(capsys, tmp_path):
    events = event("gpu_memcpy", PAGEABLE, 0, 3000), event("kernel", BF16, 3000, 1000)
    lines = report(capsys, "--kernels", write_trace(tmp_path, *events)).splitlines()
    assert lines[0] == "Host-to-device copies dominate."
    assert f"100.0%  1.000 ms  1      1.000 ms  1.000 ms  1.000 ms  {BF16}" in lines


def test_unreadable_events_are_counted(capsys, tmp_path):
    path = write_trace(tmp_path, event("kernel", BF16, 0, None), event("kernel", BF16, 0, 5))
    assert main(["report", "--kernels", path]) == 0
    assert capsys.readouterr().err.endswith("a name or a duration: 1\n")


def test_the_page_never_replaces_a_recording(capsys, recording, log):
    before = log.read_bytes()
    assert "would overwrite" in report(capsys, "--html", log, recording, code=2)
    misnamed = log.rename(log.with_suffix(".html"))
    assert "would overwrite" in report(capsys, "--html", misnamed, misnamed, code=2)
    assert misnamed.read_bytes() == before


def test_the_page_replaces_an_older_one(capsys, recording, tmp_path):
    page = tmp_path / "report.html"
    page.write_text("older")
    report(capsys, recording, "--html", page)
    assert page.read_text(encoding="utf-8").startswith("<!doctype html>")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name a recording"),
        (["gone.csv"], "gone.csv"),
        (["log.csv", "--kernels", "gone.json"], "gone.json: cannot be read: No such file"),
        (["log.csv", "--kernels", "log.csv"], "not a PyTorch profiler trace"),
        (["log.csv", "--html", "no/page.html"], "no folder"),
        (["log.csv", "--html", "."], "cannot write"),
        (["log.csv"] * 1001, "1000 files at most"),
    ],
)
def test_bad_input_gets_one_line(capsys, monkeypatch, log, words, cause):
    monkeypatch.chdir(log.parent)
    (line,) = report(capsys, *words, code=2).splitlines()
    assert cause in line


def test_the_brief_has_verdict_figures_and_next_step_but_no_table():
    lines = brief(summary_of(source(STARVED))).splitlines()
    assert lines[0] == "The GPUs are often idle."
    assert "idle 7" in lines[2]
    assert any(line.startswith("  Next: GPU readings do not show why") for line in lines)
    assert len(lines) <= 10


def test_the_brief_of_a_run_with_no_gpu_gives_reasons():
    text = brief(Summarizer(Origin()).result())
    assert "never used a GPU" in text
    assert "--gres" in text

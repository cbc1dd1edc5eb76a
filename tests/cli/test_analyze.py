import gzip
import json
import subprocess
import sys
import tracemalloc

import pytest

from gpumond.cli.main import main
from gpumond.history.recording.writer import Recorder
from gpumond.model.snapshot import Origin
from tests.support.logs import ASLEEP, SPINNING, START, WORKING, hang, read, smi_lines, smi_log

HANG = smi_log(hang, gpus=4, seconds=700, step=5)


@pytest.fixture
def run(tmp_path, capsys):
    def run(content, *flags):
        path = tmp_path / "gpu.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return main(["analyze", str(path), *flags]), *capsys.readouterr()

    return run


@pytest.fixture
def analyze(run):
    def analyze(content, *flags):
        code, out, _ = run(content, "--json", *flags)
        assert code == 0
        return json.loads(out)

    return analyze


def hangs(result):
    return [finding for finding in result["findings"] if finding["kind"] == "hang"]


def test_a_hang_is_found_and_its_suspect_named(analyze):
    result = analyze(HANG)
    (finding,) = hangs(result)
    assert (result["schema_version"], result["start"], result["seconds"]) == (1, START, 695)
    assert (finding["suspects"], finding["suspect_uuids"]) == ([1], [None])
    assert (finding["job_id"], finding["end"]) == (None, None)
    assert finding["start"] == pytest.approx(START + 240, abs=20)


def test_each_gpu_is_summed_up(analyze):
    log = smi_log(lambda gpu, t: WORKING if t < 300 else ASLEEP, gpus=1, seconds=400)
    (gpu,) = analyze(log.replace("55 %", "4294967295 %", 2))["gpus"]
    states = {"working": 300, "idle": 100, "waiting": 0, "unknown": 0}
    assert gpu == {
        "index": 0,
        "uuid": None,
        "model": "NVIDIA H200",
        "samples": 400,
        "mean_utilization_ratio": pytest.approx(0.75, abs=1 / 400),
        "mean_power_watts": pytest.approx(538.75, abs=(680 - 115) / 400),
        "peak_power_watts": 680,
        "power_limit_watts": 700,
        "peak_memory_bytes": 70123 * 2**20,
        "working_seconds": pytest.approx(300, abs=1),
        "waiting_seconds": 0,
        "idle_seconds": 100,
        "unknown_seconds": 0,
        "unsplit_seconds": 0,
        "state_seconds": pytest.approx(states, abs=30),
        "rejected": {"memory_activity_ratio": 2},
    }


def test_text_has_the_gpus_and_the_findings_and_no_control_characters(run):
    code, out, err = run(HANG.replace("H200", "H\x1b[2J200"))
    assert (code, err) == (0, "")
    assert "4 GPUs, 11.6 min from 2026-07-14" in out
    assert "NVIDIA H\\x1b[2J200  140" in out
    assert "CRITICAL hang, suspect GPU 1, from" in out
    assert "Working  Waiting  Idle  Unknown" in out


def test_no_findings_is_said_only_when_all_was_judged(run, analyze):
    healthy = smi_log(lambda gpu, t: WORKING, seconds=120)
    assert run(healthy)[1].endswith("No findings.\n")
    assert analyze(healthy)["unchecked"] == []
    brief = smi_log(lambda gpu, t: WORKING, seconds=3)
    assert "Could not judge:" in run(brief)[1]
    assert "No findings" not in run(brief)[1]
    assert "too few readings" in analyze(brief)["unchecked"][0]


def test_the_split_adds_up_and_a_hole_in_the_log_is_unknown(analyze):
    rows = smi_log(lambda gpu, t: (60, 30, 400), gpus=1, seconds=300).splitlines(keepends=True)
    result = analyze("".join(rows[:100] + rows[200:]))
    split = [result["gpus"][0][f"{s}_seconds"] for s in ("working", "waiting", "idle", "unknown")]
    assert split == pytest.approx([120, 0, 80, 100], abs=2)
    assert sum(split) == pytest.approx(result["seconds"])


@pytest.mark.parametrize(("traffic", "hung"), [("2.1e8,5.8e8", True), ("5.7e9,5.3e9", False)])
def test_traffic_tells_a_hang_from_a_loop_of_all_reduces(analyze, traffic, hung):
    header, *rows = smi_lines(lambda gpu, t: WORKING if t < 240 else SPINNING, 2, 700, 5)
    lines = [f"pcie_tx_bytes_s,pcie_rx_bytes_s,{header}", *(f"{traffic},{row}" for row in rows)]
    assert bool(hangs(analyze("".join(lines)))) == hung


def test_only_the_gpus_of_one_group_are_compared(analyze):
    result = analyze(HANG, "--group", "0,1", "--group", "2-3")
    assert sorted((f["gpus"], f["suspects"]) for f in hangs(result)) == [
        ([0, 1], [1]),
        ([2, 3], []),
    ]


def test_findings_keep_the_files_own_times_when_its_time_goes_back(analyze):
    result = analyze(smi_log(gpus=4, start=START + 86400) + HANG)
    assert [f["start"] for f in hangs(result)] == [f["start"] for f in hangs(analyze(HANG))]


def test_a_recording_gives_the_findings_of_its_log(analyze, run, tmp_path):
    written = bytearray()
    recorder = Recorder(written.extend, Origin(simulated=True))
    for frame in read(tmp_path, HANG).frames:
        recorder.add(frame)
    recorder.close()
    assert analyze(bytes(written)) == analyze(HANG) | {"simulated": True}
    assert run(bytes(written))[1].startswith("SIMULATED")


def test_thresholds_come_from_the_daemons_file_and_flags(analyze, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text('interval = "5s"\n[detect]\nhang-after = "20m"\n')
    assert not hangs(analyze(HANG, "--config", str(config), "--interval", "5s"))
    assert hangs(analyze(HANG, "--config", str(config), "--detect.hang-after", "3m"))


def test_what_was_skipped_is_on_standard_error_and_in_the_json(run):
    _, out, err = run(HANG[:-20], "--json")
    (note,) = json.loads(out)["notes"]
    assert "line 561" in note
    assert err.endswith(f"gpu.csv: note: {note}\n")


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--group", "a"], "--group: expected GPU indexes"),
        (["--group", "3-1"], "--group: expected GPU indexes"),
        (["--group", "0,1", "--group", "1,2"], "more than one --group has GPU 1"),
        (["--group", "8"], "--group names GPU 8"),
        (["--power-limit", "nan"], "--power-limit: expected a number from 1 to 5000"),
        (["--interval", "0"], "--interval: expected a duration"),
        (["--gpus", "0"], "--gpus: expected a number from 1 to 256"),
        (["--columns", "timestamp,index"], "--columns has no column utilization.gpu"),
    ],
)
def test_a_bad_flag_gets_one_line(run, flags, problem):
    code, out, err = run(HANG, *flags)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert problem in err


def test_gzip_on_standard_input(analyze):
    command = [sys.executable, "-m", "gpumond", "analyze", "-", "--json"]
    output = subprocess.check_output(command, input=gzip.compress(HANG.encode()))
    assert json.loads(output) == analyze(HANG)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr("gpumond.history.logs.rows._MAX_CACHED_CELLS", 1000)  # so that it fills

    def peak(seconds):
        path = tmp_path / "long.csv"
        with path.open("w") as file:
            file.writelines(smi_lines(lambda gpu, t: (99, 55, 600 + t / 100), 1, seconds))
        tracemalloc.start()
        try:
            main(["analyze", str(path)])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # the imports
    assert peak(12_000) < 1.2 * peak(4000)  # both are several blocks long

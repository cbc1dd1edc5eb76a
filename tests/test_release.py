"""What a release offered keeps working, and what it stored keeps opening. Additions are fine.

Each folder data/release-* has a release's interface, one line for each part, with a recording that
it wrote (on the stand-in driver) and a configuration file.
"""

import gzip
import json
import re
from pathlib import Path

import pytest

import gpumond
from gpumond.cli.main import COMMANDS, main
from gpumond.history.options import LogOptions
from gpumond.history.reader import read_log
from tests.support.daemon import Daemon, wait_for
from tests.support.prometheus import ROOT

RELEASES = sorted((Path(__file__).parent / "data").glob("release-*"))
ROUTES = "/", "/metrics", "/healthz", "/readyz", "/health", "/api/v1/status"


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def promised(release, *starts):
    lines = (release / "interface.txt").read_text().splitlines()
    found = {line for line in lines if line.startswith(starts)}
    assert found
    return found


def fields(value, path):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from fields(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from fields(inner, f"{path}[]")


def series(text):
    """Read as written, since prometheus-client's parser adds _total to DCGM's counters."""
    for name, labels in re.findall(r"^(\w+)(?:\{(.*)\})? ", text, re.M):
        yield f"metric {name}"
        for label in re.findall(r'(\w+)="(?:[^"\\]|\\.)*"', labels):
            yield f"metric {name} {label}"


def test_commands_and_flags(release, capsys):
    offered = set()
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        for names in re.findall(r"^  (-\S.*?)(?:  |$)", capsys.readouterr().out, re.M):
            offered |= {f"flag {command} {f}" for f in re.findall(r"(?:^|(?<=, ))-[\w.-]+", names)}
    assert sorted(promised(release, "flag") - offered) == []


def test_exit_codes(release):
    for line in promised(release, "exit"):
        _, *words, code = line.split()
        assert main(words) == int(code), line


@pytest.mark.slow
def test_routes_metrics_and_status_under_the_released_configuration(release, tmp_path):
    offered = set()
    flags = "--config", release / "config.toml", "--compat=dcgm,jobstats", "--metrics.link-detail"
    for scenario in "mixed", "faults", "shared":
        with Daemon(tmp_path / scenario, "--demo", scenario, *flags) as daemon:
            wait_for(lambda: daemon.get("/readyz")[0] == 200)
            offered |= {f"route {route} {daemon.get(route)[0]}" for route in ROUTES}
            offered |= set(series(daemon.get("/metrics")[1]))
            offered |= set(fields(status := daemon.status(), "json status"))
            assert status["node"] == "node1"
    assert sorted(promised(release, "route", "metric", "json status") - offered) == []


def test_the_json_and_the_totals_of_a_stored_recording(release, capsys):
    offered = set()
    for command in "analyze", "report":
        assert main([command, str(release / "recording-v1.jsonl.gz"), "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        offered |= set(fields(result, f"json {command}"))
    totals = "stored {uuid} {seconds:.0f} s, {energy_joules:.2g} J, {peak_memory_bytes:.0f} bytes"
    offered |= {totals.format(**gpu) for gpu in result["gpus"]}
    offered |= {f"stored phase {phase['name']}" for phase in result["phases"]}
    assert sorted(promised(release, "json analyze", "json report", "stored") - offered) == []


def test_every_stored_reading_is_read(release):
    path = release / "recording-v1.jsonl.gz"
    _, *lines = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    for line, frame in zip(lines, read_log(str(path), LogOptions())[1], strict=True):
        assert frame.time == line["time"]
        for stored, gpu in zip(line["gpus"], frame.gpus, strict=True):
            values = stored.get("values", {})
            assert {name: gpu.values.get(name) for name in values} == values


def test_alerts_and_documented_recording_rules(release):
    text = "".join(path.read_text() for path in ROOT.glob("deploy/prometheus/*.yml"))
    offered = {" ".join(rule) for rule in re.findall(r"- (alert|record): *(\S+)", text)}
    assert sorted(promised(release, "alert", "record") - offered) == []


def test_phase_is_a_context_manager_and_a_decorator_that_needs_no_profiler():
    with gpumond.phase("train"):
        assert gpumond.phase("step")(lambda: 7)() == 7

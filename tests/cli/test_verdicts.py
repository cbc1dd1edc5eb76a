"""Holds the logs in tests/data/cases to their results, whose words the README there explains."""

import csv
import json
from functools import cache
from pathlib import Path

import pytest

from gpumond.cli.main import main
from gpumond.model.finding import IMBALANCES

FOLDER = Path(__file__).parents[1] / "data/cases"
CASES = [
    case
    for table in sorted(FOLDER.glob("*.tsv"))
    for case in csv.reader(table.read_text().splitlines()[1:], delimiter="\t")
]
SPLIT = "working_seconds", "waiting_seconds", "idle_seconds"


def holds(words, run):
    if words[0] == "report-hang":
        return [f["node"] for f in run("report")["findings"] if f["kind"] == "hang"] == words[1:]
    result = run("analyze")
    uneven = [finding for finding in result["findings"] if finding["kind"] in IMBALANCES]
    hangs = [finding for finding in result["findings"] if finding["kind"] == "hang"]

    def seconds(finding):
        return (finding["end"] or result["end"]) - finding["start"]

    def all_name(findings, gpus):
        return all(finding["suspects"] == [*map(int, gpus)] for finding in findings)

    match words:
        case ["quiet"]:
            return not uneven and not hangs
        case ["no-suspect"]:
            return not hangs and all_name(uneven, [])
        case ["imbalance", gpu, *ratio]:
            found = uneven and not hangs and all_name(uneven, [gpu])
            return found and all(
                max(uneven, key=seconds)["waiting_ratio"] == pytest.approx(float(one), abs=0.15)
                for one in ratio
            )
        case ["hang", *gpus]:
            return hangs and all_name(hangs, gpus)
        case ["hangs-end", most]:
            return all(seconds(finding) <= float(most) for finding in hangs)
        case ["unchecked"]:
            return result["unchecked"]
    return holds_of_gpus(words, result, run)


def holds_of_gpus(words, result, run):
    match words:
        case ["gpus", count]:
            return len(result["gpus"]) == int(count)
        case ["idle", gpu]:
            idle = [one for one in result["findings"] if one["kind"] == "idle_allocation"]
            return [one["suspects"] for one in idle] == [[int(gpu)]]
        case ["finding", kind, gpu]:
            found = [one for one in result["findings"] if one["kind"] == kind]
            return [one["suspects"] for one in found] == [[int(gpu)]]
        case ["unchecked-not", text]:
            return text not in " ".join(run("report")["unchecked"])
        case ["same-split"]:
            report = run("report")
            return split_of(result) == pytest.approx(split_of(report), abs=0.01 * result["seconds"])
        case ["verdict-not", *text]:
            return " ".join(text) not in run("report")["verdict"]["text"]
    raise ValueError(words)


def split_of(result):
    return [gpu[key] for gpu in result["gpus"] for key in SPLIT]


@pytest.mark.parametrize(
    ("name", "flags", "expected", "shows"), CASES, ids=[" ".join(c[:2]).strip() for c in CASES]
)
def test_a_log_gets_its_result(capsys, name, flags, expected, shows):
    @cache
    def run(command):
        assert main([command, str(FOLDER / name), "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    if word := expected.partition("refused ")[2]:
        assert main(["analyze", str(FOLDER / name)]) == 2
        message = capsys.readouterr().err.partition(name)[2]
        assert word in message
        assert "--columns" not in message
        return
    for one in expected.split(";"):
        assert any(holds(either.split(), run) for either in one.split("|")), (
            f"{shows}: not {one.strip()}, with {run('analyze')['findings']}"
        )


def test_every_log_has_a_result():
    assert {path.name for path in FOLDER.glob("*.gz")} == {name for name, *_ in CASES}

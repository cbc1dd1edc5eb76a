"""Each document has the fields and types that it declares, and so those that docs/json.md lists."""

import json

import msgspec
import pytest

from gpumond.cli.main import main
from gpumond.daemon.config import Config
from gpumond.daemon.pipeline import Pipeline
from gpumond.export.status import status
from gpumond.export.status_schema import StatusJson
from gpumond.model.snapshot import Origin
from gpumond.views.analyze import AnalysisJson
from gpumond.views.report.compare import ComparisonJson
from gpumond.views.report.schema import ReportJson
from gpumond.views.report.several import SeveralRunsJson
from tests.support.runs import START, frames, play, record
from tests.support.traces import event, write_trace


def checked(text, declared):
    """Decoding refuses a missing field or a wrong type, and drops a field that is not declared."""
    decoded = msgspec.json.decode(text, type=declared)
    assert decoded == json.loads(text)
    return decoded


def test_status():
    document = checked(json.dumps(status(Pipeline(Config(demo="healthy")).tick())), StatusJson)
    assert document["jobs"] and document["gpus"][0]["links"] and document["gpus"][0]["processes"]


@pytest.fixture
def runs(tmp_path):
    """Two folders, each with a recording of a stalled job that marks a phase, and a trace."""
    for n in 1, 2:
        (folder := tmp_path / str(n)).mkdir()
        gpus = play("gpt-waiting-1", 120), play("gpt-stalled-1", 120)
        run = frames(*gpus, start=START + 500 * n, every=10, phases=[("train", 0)], job=str(n))
        record(folder / "run.jsonl.gz", Origin("n1", "train.py"), run)
        write_trace(folder, event("kernel", "gemm", 5, 9 * n))
    return tmp_path / "1", tmp_path / "2"


def test_the_documents_of_files(runs, capsys):
    def printed(declared, *arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        return checked(capsys.readouterr().out, declared)

    recordings = [folder / "run.jsonl.gz" for folder in runs]
    assert printed(AnalysisJson, "analyze", recordings[0])["findings"]
    report = printed(ReportJson, "report", runs[0], "--launches")
    assert all(report[key] for key in ("advice", "findings", "phases", "trace_ranks", "launches"))
    assert len(printed(SeveralRunsJson, "report", *recordings)["runs"]) == 2
    assert all(printed(ComparisonJson, "report", "--compare", *runs)["changes"].values())

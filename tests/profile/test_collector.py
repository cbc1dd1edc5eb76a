import pytest

from gpumond.profile.collector import MAX_SUMMED_EXPORT, Collector
from gpumond.profile.tracing import Tracing


@pytest.mark.parametrize(
    ("size", "why"),
    [(100, "not a PyTorch profiler trace"), (MAX_SUMMED_EXPORT + 1, "would take long to read")],
    ids=["damaged", "large"],
)
def test_an_export_that_the_summary_leaves_out_is_still_saved(tmp_path, size, why):
    with (tmp_path / "nsys.sqlite").open("wb") as export:
        export.truncate(size)
    traced = Collector(Tracing(tmp_path, None, "nsys"), tmp_path / "run.jsonl.gz", "node").finish()
    assert traced.summary is None
    assert "The summary leaves the traces out" in traced.lines[-1] and why in traced.lines[-1]
    assert (tmp_path / "run-trace-nsys.sqlite").stat().st_size == size

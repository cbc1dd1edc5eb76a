import pytest

from gpumond.export.metrics.verdicts import findings
from gpumond.model.evidence import XidCount
from gpumond.model.finding import Finding, Verdict
from gpumond.model.gpu import Card
from gpumond.model.job import Job, Usage
from gpumond.model.snapshot import Frame, Snapshot

CARDS = (Card(0, "GPU-0"),)
XID = Finding("gpu_fault", "warning", CARDS, CARDS, 10, 10, XidCount(94, 1), "ecc", "7")


@pytest.mark.parametrize(
    ("lasting", "kept", "job_end", "expected"),
    [
        pytest.param((XID,), XID, None, [[1], [110], []], id="lasts"),
        pytest.param((), XID._replace(end=12), None, [[], [110], [112]], id="between two scrapes"),
        pytest.param((), XID, 15, [[], [110], [115]], id="ends with its job"),
        pytest.param((XID,), XID, 15, [[1], [110], []], id="outlasts its job"),
        pytest.param((XID._replace(start=18),), XID._replace(end=12), None, [[1], [118], []]),
    ],
)
def test_a_findings_cause_and_times_outlast_it(lasting, kept, job_end, expected):
    usage = (Usage(Job("7"), 0, job_end, findings=(kept,)),)
    verdict = Verdict(findings=lasting)
    snapshot = Snapshot(Frame(20, ()), "n", "nvml", verdict=verdict, usage=usage, clock_offset=100)
    now, start, end, _ = findings(snapshot, [])
    assert [[value for _, value in one.samples] for one in (now, start, end)] == expected
    labels = dict(zip(start.labels, start.samples[0][0], strict=True))
    assert (labels["cause"], labels["xid"]) == ("ecc", "94")

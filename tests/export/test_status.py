"""Step time, FLOP utilization and unsplit time in `status`, from a made-up snapshot."""

from gpumond.export.status import status
from gpumond.export.text.job import job_summary
from gpumond.export.text.node import facts, overview
from gpumond.model.finding import Unchecked, Verdict
from gpumond.model.gpu import Card, Gpu
from gpumond.model.job import Hold, Job, Usage
from gpumond.model.snapshot import Frame, Snapshot
from gpumond.model.split import TimeSplit

CARDS = Card(0, "GPU-0", "H200"), Card(1, "GPU-1", "H200")
SPLIT = TimeSplit(54, 0, 6)
USAGE = Usage(Job("7", (Hold(CARDS[1].key),)), 0, split=SPLIT)


def status_of(values, unsplit=(), usage=USAGE):
    keys = [card.key for card in CARDS]
    verdict = Verdict(
        states=dict.fromkeys(keys, "working"),
        recent=dict.fromkeys(keys, SPLIT),
        unsplit=frozenset(card.key for card in unsplit),
    )
    frame = Frame(60, (Gpu(CARDS[0], values, 60), Gpu(CARDS[1], {}, 60)))
    return status(Snapshot(frame, "n1", "nvml", verdict=verdict, usage=(usage,)))


def lines(result):
    return [" ".join(line.split()) for line in overview(result).split("\n")]


def test_step_and_flops_have_columns_only_where_a_gpu_has_them():
    result = status_of({"step_seconds": 0.0612, "flops_ratio": 0.41})
    assert {
        "GPU Last Working Waiting Idle Unknown Step FLOP util",
        "0 60 s 90% 0% 10% 0% 0.061 s 41%",
        "1 60 s 90% 0% 10% 0% - -",
    } <= set(lines(result))
    assert "micro-batch" in overview(result) and "gpu 0 step_seconds 0.0612" in facts(result)
    assert "GPU Last Working Waiting Idle Unknown" in lines(status_of({}))


def test_unsplit_time_is_called_busy():
    result = status_of({}, CARDS[1:])
    assert [gpu["recent"]["unsplit_seconds"] for gpu in result["gpus"]] == [0, 54]
    assert {"0 60 s 90% - 0% 10% 0%", "1 60 s - 90% - 10% 0%"} <= set(lines(result))
    assert [line.split()[2] for line in lines(result) if "H200" in line] == ["working", "busy"]
    assert "GPU time: 90% busy, 10% idle" in job_summary(result, "7")


def test_a_job_is_unsplit_by_its_own_gpus_and_stays_so_after_its_end():
    assert status_of({}, CARDS[:1])["jobs"][0]["unsplit_seconds"] == 0
    ended = USAGE._replace(end=50, unchecked=(Unchecked("light_work", CARDS[1:]),))
    assert status_of({}, usage=ended)["jobs"][0]["unsplit_seconds"] == 54

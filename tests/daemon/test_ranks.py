"""Ranks on their way through the daemon: when they are sampled, and who gets to see them."""

import json
import threading

import pytest
import structlog
from structlog.testing import capture_logs

from gpumond.daemon import host
from gpumond.daemon.config import Config
from gpumond.daemon.journal import Journal
from gpumond.daemon.outputs import HangSignal
from gpumond.daemon.state import from_json, to_json
from gpumond.detect.detector import Detector
from gpumond.detect.ranks.history import RankHistory
from gpumond.detect.thresholds import Thresholds
from gpumond.export.settings import MetricsSettings
from gpumond.export.status import status
from gpumond.jobs.settings import SlurmSettings
from gpumond.model.finding import Verdict
from gpumond.model.gpu import Card, Gpu, Process
from gpumond.model.job import Allocation, Owner
from gpumond.model.rank import RankSample, TaskSample
from gpumond.model.snapshot import Frame
from tests.support.pipeline import Rig, Store
from tests.support.shell import idle_shell

HIDDEN = 4_999_999  # above the kernel's largest pid
WAITING = Verdict(states={"GPU-a": "waiting"})


@pytest.fixture(scope="module")
def hung():
    return Rig(Config(demo="hang"))


@pytest.fixture
def watch(monkeypatch):
    monkeypatch.setattr(host, "WAIT_SECONDS", 30)
    return host.HostWatch(SlurmSettings())


def frame(time, pid, **details):
    gpu = Gpu(Card(0, "GPU-a"), processes=(Process(pid), Process(HIDDEN)), **details)
    return Frame(time, (gpu,), Allocation(owners={pid: Owner("python", "ann")}))


def test_sampling_follows_the_need_and_a_hidden_pid_is_not_called_gone(watch):
    def sampled(times, verdict):
        return [t for t in times if watch.add_to(frame(t, child.pid), verdict).ranks]

    with idle_shell({"RANK": "5"}) as child:
        assert sampled(range(0, 130, 2), Verdict()) == [0, 60, 120]
        assert sampled([130, 130.5, 131, 133], WAITING) == [130, 131, 133]
        (rank,) = watch.add_to(frame(135, child.pid), WAITING).ranks
        assert (rank.main.pid, rank.rank, rank.gpus) == (child.pid, 5, ("GPU-a",))
    (rank,) = watch.add_to(Frame(136, ()), Verdict()).ranks
    assert (rank.main.state, rank.rank) == ("gone", 5)


def test_a_stuck_read_costs_one_thread_and_its_error_is_reported(watch, monkeypatch):
    release, threads = threading.Event(), []

    def stuck(*_):
        threads.append(threading.current_thread())
        release.wait(30)
        raise ValueError("odd")

    monkeypatch.setattr(host, "WAIT_SECONDS", 0)
    monkeypatch.setattr(host.RankSampler, "sample", stuck)
    assert not any(watch.add_to(frame(t, 1), WAITING).ranks for t in range(9))
    release.set()
    for thread in threading.enumerate():
        if thread.name == "host":
            thread.join()
    watch.add_to(frame(9, 1), WAITING)
    assert len(threads) == 1
    assert [one.detail for one in watch.failures.values()] == ["rank_samples: ValueError('odd')"]


def test_without_samples_a_finding_has_the_drivers_pids():
    (finding,) = Detector(Thresholds()).step(frame(0, 7, fault="lost")).findings
    found = [(one.pid, one.gpu.index, one.rank, one.cause) for one in finding.processes]
    assert found == [(7, 0, None, None), (HIDDEN, 0, None, None)]


def test_a_failure_to_explain_leaves_the_finding(monkeypatch):
    monkeypatch.setattr(RankHistory, "explain", lambda *_: 1 / 0)
    ranks = (RankSample(TaskSample(7, "running")),)
    verdict = Detector(Thresholds()).step(frame(0, 7, fault="lost")._replace(ranks=ranks))
    assert [finding.kind for finding in verdict.findings] == ["gpu_fault"]
    assert verdict.failures["processes"] == 1


def test_a_restart_keeps_the_ranks_and_hiding_users_drops_them_before_and_after(hung):
    def hang(status):
        return next(one for one in status["jobs"][0]["findings"] if one["kind"] == "hang")

    live = hung.store.snapshot
    (account,) = from_json(json.loads(json.dumps(to_json(hung.pipeline.state()))), 0).accounts
    recalled = live._replace(usage=(account.usage,))
    late = {"pid": 424205, "gpu": 5, "rank": 5, "suspect": True, "cause": "stopped"}
    hiding = Config(metrics=MetricsSettings(hide_users=True))
    for snapshot in live, recalled:
        assert late | {"location": None} in hang(status(snapshot))["processes"]
        assert "pid 424205" in hang(status(snapshot))["evidence"]
        hidden = hang(Store(snapshot, hiding, hung.pipeline.clock).status())
        assert not hidden["processes"] and "424205" not in json.dumps(hidden)
    assert account.usage.host == live.usage[0].host._replace(memory_bytes=None)


def test_a_cause_that_is_found_later_is_logged_once(hung):
    explained = hung.store.snapshot
    bare = tuple(finding.anonymous() for finding in explained.verdict.findings)
    unexplained = explained._replace(verdict=explained.verdict._replace(findings=bare))
    with capture_logs() as lines:
        journal = Journal(structlog.get_logger(), explained.frame.time)
        for snapshot in unexplained, explained, unexplained, explained:
            journal.note(snapshot, 0)
    raised, later = (line for line in lines if line["event"].startswith("finding"))
    assert (raised["event"], later["event"]) == ("finding raised", "finding explained")
    assert "stopped" in [one["cause"] for one in later["processes"]]


def test_a_hang_is_signalled_at_once_and_then_every_minute(hung, tmp_path):
    def signalled(time, snapshot):
        (tmp_path / "hang").unlink(missing_ok=True)
        signal.note(snapshot._replace(frame=Frame(time, ())))
        return (tmp_path / "hang").exists()

    signal, snapshot = HangSignal(tmp_path), hung.store.snapshot
    assert not signalled(0, snapshot._replace(verdict=Verdict()))
    assert [t for t in range(0, 130, 10) if signalled(t, snapshot)] == [0, 60, 120]

import gzip
import json
import os
import pickle

import pytest

from gpumond.cli.main import main
from gpumond.model.snapshot import Origin
from gpumond.traces.flight import folder, load
from tests.support.dumps import START, Job
from tests.support.runs import frames, play, record

ALL = range(4)
REST = 0, 1, 3


@pytest.fixture
def report(capsys):
    def run(*paths):
        assert main(["report", "--json", *map(str, paths)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def in_process(monkeypatch):
    """The child process is there for bad files, and takes most of the time."""
    monkeypatch.setattr(folder, "load", lambda path, use: use(pickle.loads(load._read(path))))


def blame(document):
    causes = [finding["cause"] for finding in document["findings"]]
    return *causes, document["flight_recorder"]["suspect_ranks"]


def test_names_rank_call_and_line_in_every_view(tmp_path, capsys, report):
    dumps = Job(4).call(REST).write(tmp_path / "dumps")
    (dumps / "notes.txt").write_text("hello")
    os.mkfifo(dumps / "trigger0.pipe")
    assert main(["report", str(dumps), "--html", str(tmp_path / "a.html")]) == 0
    text = capsys.readouterr().out
    title = "Rank 2 missed all_reduce #4 of group 0 (default_pg) at train.py:31"
    assert text.startswith(title)
    assert "GPU" not in text
    assert title in (tmp_path / "a.html").read_text()
    document = report(*dumps.glob("trace_*"))
    assert document["unchecked"] == []
    assert [
        (p["rank"], p["suspect"], p["location"]) for p in document["findings"][0]["processes"]
    ] == [(rank, rank == 2, f"/home/a/train.py:{10 if rank == 2 else 31}") for rank in ALL]


def chain(backend="nccl"):
    job = Job(4, backend, g1=[0, 1], g2=[2, 3], g3=[1, 2])
    return job.call([0, 1]).call([2], group="2")


def batch(job, rank, name, done):
    job.call([rank], name, "1", retired=False, state="scheduled", done=done)
    return job.call([rank], "coalesced", "1", transfer=True, step=0, done=done)


def after_batches():
    job = Job(4, g1=[1, 2])
    return batch(batch(job, 1, "send 0->1", True), 2, "recv 1<-0", True).call(REST)


CASES = {
    "a victim in another group": (chain, "missed", [3]),
    "two at once": (lambda: Job(4).call([0, 1]), "missed", [2, 3]),
    "a peer counted within its group": (
        lambda: Job(4, g1=[1, 3]).call([0, 2]).call([1], "recv 0<-1", "1"),
        "missed",
        [3],
    ),
    "an unfinished batch": (
        lambda: batch(Job(4, g1=[1, 3]).call([0, 2]), 1, "recv 0<-1", False),
        "missed",
        [3],
    ),
    "finished batches are no wait": (after_batches, "missed", [2]),
    "a victim behind its peer's queue": (
        lambda: Job(4, g1=[0, 1], g2=[1, 3]).call([1], group="2").call([0, 1], group="1").call([2]),
        "missed",
        [3],
    ),
    "another operation": (lambda: Job(4).call(REST).call([2], "broadcast"), "mismatched", [2]),
    "another size": (lambda: Job(4).call(REST).call([2], input_sizes=[[5]]), "mismatched", [2]),
    "another type": (lambda: Job(4).call(REST).call([2], input_dtypes=["Int"]), "mismatched", [2]),
    "half against half": (lambda: Job(4).call([0, 1]).call([2, 3], "broadcast"), "mismatched", []),
    "all_to_all may be uneven": (
        lambda: Job(4).call(REST, "all_to_all").call([2], "all_to_all", input_sizes=[[5]]),
        "stuck",
        [],
    ),
    "a GPU that never began": (
        lambda: Job(4).call(REST, state="started").call([2]),
        "not_started",
        [2],
    ),
    "a GPU that never ended": (
        lambda: Job(4).call(REST, done=True).call([2]).call(REST),
        "unfinished",
        [2],
    ),
    "a failed GPU whose host queued the next call": (
        lambda: Job(4).call(REST, done=True).call([2]).call(ALL),
        "unfinished",
        [2],
    ),
    "failed GPUs in groups of two": (
        lambda: (
            Job(4, g1=[0, 1], g2=[2, 3])
            .call([1], group="1", done=True)
            .call([0], group="1")
            .call([3], group="2", done=True)
            .call([2], group="2")
            .call([1, 2, 3])
        ),
        "unfinished",
        [0, 2],
    ),
    "a call that timed out": (
        lambda: Job(4).call(REST, done=True, state="scheduled"),
        "missed",
        [2],
    ),
    "a circle": (lambda: Job(4, g1=[0, 2]).call(REST).call([2], group="1"), "deadlock", [2]),
    "two groups in another order": (
        lambda: Job(4, g1=list(ALL)).call(REST).call(ALL, group="1").call([2]),
        "deadlock",
        [2],
    ),
}


@pytest.mark.usefixtures("in_process")
class TestCauses:
    @pytest.mark.parametrize("case", CASES)
    def test_root(self, tmp_path, report, case):
        make, *expected = CASES[case]
        for options in {}, {"only_active": True}, {"keep": 2}:
            assert list(blame(report(make().write(tmp_path, **options)))) == expected, options

    def test_gloo_lists_no_members(self, tmp_path, report):
        assert blame(report(chain("gloo").write(tmp_path))) == ("missed", [3])

    def test_gloo_marks_a_timeout_as_done(self, tmp_path, report):
        job = Job(4, "gloo").call(REST, done=True)
        assert blame(report(job.write(tmp_path))) == ("missed", [2])

    def test_a_timeout_that_the_job_outlived_is_no_wait(self, tmp_path, report):
        job = Job(4, "gloo", g1=list(ALL), g2=[2, 3]).call(REST, group="1", done=True)
        job.call(ALL, done=True).call([2], group="2")
        assert blame(report(job.write(tmp_path))) == ("missed", [3])

    def test_too_few_dumps_blame_nobody(self, tmp_path, report):
        document = report(Job(4).call(REST).write(tmp_path, [0]))
        assert blame(document) == ([],)
        assert "no dump of ranks 1-3" in document["unchecked"][0]

    def test_a_rank_with_no_dump(self, tmp_path, report):
        hung = Job(4).call(REST).write(tmp_path / "a", REST)
        assert blame(report(hung)) == ("no_dump", [2])
        for job, expected in (Job(4), ([],)), (Job(4).call(REST), ("missed", [2])):
            document = report(job.write(tmp_path / "b", [0, 1, 2]))
            assert blame(document) == expected
            assert "no dump of rank 3" in document["unchecked"][0]

    @pytest.mark.parametrize("backend", ["nccl", "gloo"])
    def test_a_healthy_job_dumped_at_different_times(self, tmp_path, report, backend):
        job = Job(4, backend)
        job.write(tmp_path, [2])
        job.call(ALL, done=True).call(ALL, done=True).call(REST).write(tmp_path, REST)
        document = report(tmp_path)
        assert blame(document) == ([],)
        assert document["verdict"]["state"] == "unknown"
        assert "went on after the dumps of rank 2" in document["unchecked"][0]

    def test_a_wait_that_had_only_just_begun(self, tmp_path, report):
        job = Job(4).call(REST)
        for path in job.write(tmp_path).iterdir():
            os.utime(path, (job.time + 0.05,) * 2)
        document = report(tmp_path)
        assert blame(document) == ([],)
        assert "which rank 2 had not entered" in document["unchecked"][0]

    def test_an_earlier_runs_dumps(self, tmp_path, report):
        old = Job(4, start=START - 9000).call(ALL, done=True).call([1], "broadcast")
        old.write(tmp_path / "old", [1, 2])
        Job(4).call(REST).write(tmp_path / "new", REST)
        document = report(tmp_path)
        assert blame(document) == ("no_dump", [2])
        assert "several dumps of rank 1" in document["unchecked"][0]
        assert "rank 2: by their times, of another run" in document["unchecked"][1]

    def test_a_call_that_ended_when_it_was_aborted(self, tmp_path, report):
        late = {"time_discovered_completed_ns": int((START + 601) * 1e9)}
        job = Job(4).call(REST, done=True, **late)
        assert blame(report(job.write(tmp_path))) == ("missed", [2])

    @pytest.mark.parametrize("calls", [0, 1, 5])
    def test_a_group_that_was_made_again(self, tmp_path, report, calls):
        job = Job(4, g1=[0, 2])
        job.counts = {rank: {} for rank in ALL}
        for _ in range(calls):
            job.call(ALL, done=True, pg_id=2)
        assert blame(report(job.call(REST, pg_id=2).write(tmp_path))) == ("missed", [2])

    @pytest.mark.parametrize(
        ("name", "expected"),
        [
            ("rank{0}_trace.pkl", ("missed", [2])),
            ("rank_{0}_step_1", ("missed", [2])),
            ("rank0_trace_{0}", ("missed", [2])),
            ("trace_471{0}", ([],)),
            ("trace_pid{0}", ([],)),
        ],
    )
    def test_only_a_rank_in_a_name_counts(self, tmp_path, report, name, expected):
        Job(4).call(REST).write(tmp_path)
        for rank in ALL:
            (tmp_path / f"trace_{rank}").rename(tmp_path / name.format(rank))
        document = report(tmp_path)
        assert blame(document) == expected
        assert document["findings"] or "Left out 4 dumps" in document["unchecked"][0]

    def test_two_ranks_with_one_number_do_not_replace_each_other(self, tmp_path, report):
        Job(4).call(REST).write(tmp_path / "a", [0, 1])
        Job(4, start=START + 0.001).call([2, 3]).write(tmp_path / "b", [0, 1])
        assert report(tmp_path)["verdict"]["text"].startswith("No verdict: the dumps' names")

    def test_the_oldest_format(self, tmp_path, report):
        job = Job(4).call(REST)
        for rank in ALL:
            kept = "pg_id", "profiling_name", "time_created_ns", "state"
            entries = [
                {key: e[key] for key in kept} | {"seq_id": e["collective_seq_id"]}
                for e in job.entries[rank]
            ]
            (tmp_path / f"t{rank}").write_bytes(
                pickle.dumps({"version": "1.4", "entries": entries})
            )
        document = report(tmp_path)
        assert blame(document) == ("missed", [2])
        assert "no Python stacks" in document["findings"][0]["evidence"]


def test_json_and_gzip_beside_a_recording(tmp_path, report):
    job = Job(2).call([0])
    (tmp_path / "t_0.json").write_text(json.dumps(job.dump(0)))
    (tmp_path / "t_1.gz").write_bytes(gzip.compress(pickle.dumps(job.dump(1))))
    recording = record(tmp_path / "run.jsonl.gz", Origin("n1"), frames(play("gpt-stalled-3", 2)))
    document = report(tmp_path, recording)
    assert blame(document) == ("missed", [1])
    assert document["nodes"] == ["n1"]


@pytest.mark.parametrize(("earlier", "steps"), [(60, 1), (7200, 2)], ids=["same", "another"])
def test_a_hang_in_readings_and_in_dumps_is_told_once(tmp_path, capsys, in_process, earlier, steps):
    dumps = Job(2).call([0]).write(tmp_path / "dumps")
    gpus = (play("gpt-healthy", 60) + play(part, 420) for part in ("hang-spinning", "hang-asleep"))
    run = frames(*gpus, start=START - earlier, every=6)
    assert main(["report", str(dumps), record(tmp_path / "run.jsonl.gz", Origin("n1"), run)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert text.count("Next:") == steps
    assert text.count("did no work for") == text.count("Find what the suspects did") == 1


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"\x80\x02cos\nmkdir\nX\x03\0\0\0ran\x85R.", "names the Python global os.mkdir"),
        (pickle.dumps(Job(1).dump(0))[:200], "is cut off"),
        (b"", "is empty"),
        (pickle.dumps({"version": "2.4", "entries": [7]}), "is no Flight Recorder dump"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "is no Flight Recorder dump"),  # a memo of 32 GiB
        (b"\x80\x02" + bytes(20_000), "is larger than"),
    ],
    ids=["global", "cut", "empty", "shape", "memory", "size"],
)
def test_a_bad_dump_does_not_lose_the_rest(tmp_path, report, monkeypatch, content, problem):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(load, "MAX_BYTES", 10_000)
    Job(3).call([0, 1]).write(tmp_path)
    (tmp_path / "trace_0").write_bytes(content)
    document = report(tmp_path)
    assert blame(document) == ("missed", [2])
    assert problem in document["unchecked"][0]
    assert not (tmp_path / "ran").exists()


def test_no_readable_dump_is_an_error(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "holds no Flight Recorder dump" in capsys.readouterr().err
    (tmp_path / "trace_0").write_bytes(b"\x80\x02}")
    assert main(["report", str(tmp_path)]) == 2
    assert "trace_0: is cut off" in capsys.readouterr().err

import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumond import __version__
from gpumond.history.options import LogOptions, Remarks
from gpumond.history.reader import read_log
from gpumond.history.recording.writer import Recorder
from gpumond.model.errors import UserError
from gpumond.model.gpu import Card, Gpu, Link, MigInstance, Process, Xid
from gpumond.model.job import Allocation, Hold, Job, Owner
from gpumond.model.rank import RankSample, TaskSample
from gpumond.model.snapshot import Frame, Origin
from tests.support import logs

# Every stored field is set, by keyword: renaming or reordering one in the model fails here.
ORIGIN = Origin(node="n1", command='python "tr\udcffain.py"\n', simulated=True, dated=True)
CARD = Card(index=3, uuid="GPU-a", model="NVIDIA H200", minor=1, pci_bus_id="00000000:1A:00.0")
LINK = Link(
    number=0, state="down", speed_bytes_per_second=2.5e10, version="4.0", remote_type="gpu",
    remote_bus_id="00000000:1B:00.0", remote_link=2, capabilities={"p2p": True},
    traffic={"transmit_bytes_total": 8}, errors={"crc": 2},
)  # fmt: skip
FULL = Gpu(
    card=CARD,
    values={"power_watts": 0.1 + 0.2, "utilization_ratio": 1, "memory_used_bytes": 2**33},
    read_at=10.25,
    rejected=("sm_clock_hertz",),
    processes=(Process(pid=7, kind="mps", memory_bytes=2**33, gpu_instance=1), Process(8)),
    links=(LINK,),
    instances=(
        MigInstance(gpu_instance=1, uuid="MIG-b", profile="1g", values={"memory_used_bytes": 5}),
    ),
    xids=(Xid(code=79, time=10.0),),
    fault="lost",
    fault_since=9.0,
    link_totals={"crc": 2},
)
JOB = Job(
    id="42", holds=(Hold(gpu="GPU-a", mig_uuid="MIG-b"),), user="ü", account="lab",
    partition="gpu", uid=1000, source="scontrol", suspended=True, run="1",
)  # fmt: skip
ALLOCATION = Allocation(
    jobs=(JOB,),
    owners={7: Owner(name="python", user="ü", job_id="42", infrastructure=True)},
    scheduler="slurm",
    complete=True,
    own_job="42",
    scope=frozenset({"GPU-a"}),
)
FRAMES = [
    Frame(10.25, (FULL,), ALLOCATION, "train"),
    Frame(10.5, (FULL._replace(values={"power_watts": 9}, xids=(), processes=()),), ALLOCATION),
    Frame(10.75, (Gpu(Card(0)), Gpu(CARD))),
    Frame(11, ()),
]
# What version 1 looks like. If this no longer reads, the format needs a new version.
VERSION_1 = """\
{"format":"gpumond-recording","version":1,"gpumond":"0.1.0","node":"n1"}
{"time":1.5,"gpus":[{"card":{"index":0,"uuid":"GPU-a"},"values":{"power_watts":90,\
"utilization_ratio":0.5},"read_at":1.5,"processes":[{"pid":7}]}],"allocation":{"jobs":[{"id":"42",\
"holds":[{"gpu":"GPU-a"}]}]},"phase":"train"}
{"time":2,"gpus":[{"values":{"power_watts":95,"utilization_ratio":null},"read_at":2}]}
"""


def recorded(frames, close=True):
    written = bytearray()
    recorder = Recorder(written.extend, ORIGIN)
    for frame in frames:
        recorder.add(frame)
    recorder.close() if close else recorder.flush()
    return bytes(written)


def test_frames_come_back_exactly(read):
    assert read(recorded(FRAMES)) == (ORIGIN, FRAMES, [])


def test_fields_added_since_the_first_release_come_back(read):
    gpu = Gpu(
        Card(0, serial="1650000000001"),
        processes=(Process(7, gpu_instance=1, compute_instance=2),),
        instances=(MigInstance(1, "MIG-b", compute_instance=2),),
        fault="reset_needed",
    )
    assert read(recorded([Frame(1, (gpu,))])).frames == [Frame(1, (gpu,))]


def test_version_1_still_reads(read):
    gpu = Gpu(Card(0, "GPU-a"), {"power_watts": 95}, 2, processes=(Process(7),))
    allocation = Allocation((Job("42", (Hold("GPU-a"),)),))
    assert read(VERSION_1).frames[1] == Frame(2, (gpu,), allocation, "train")


def test_what_a_later_gpumond_adds_is_skipped(read):
    later = VERSION_1.replace('"power_watts"', '"new_volts":1,"power_watts"')
    for known in "read_at", "time", "node", "pid":
        later = later.replace(f'"{known}"', f'"new":[],"{known}"')
    assert read(later) == read(VERSION_1)


def test_version_1_is_written_with_every_field_and_read_back(read):
    """The stored text was written by release 0.1.0, so a change to the model cannot move it."""
    stored = (Path(__file__).parent / "all-fields-v1.jsonl").read_text()
    assert read(stored) == (ORIGIN, FRAMES, [])
    written = gzip.decompress(recorded(FRAMES)).decode()
    assert written.replace(f'"{__version__}"', '"0.1.0"') == stored


def test_kinds_that_a_later_gpumond_adds_get_a_cautious_meaning(read):
    later = gzip.decompress(recorded(FRAMES)).decode()
    for name in "slurm", "scontrol", "lost", "mps", "down":
        later = later.replace(f'"{name}"', '"new"')
    frame = read(later).frames[0]
    (gpu,), (job,) = frame.gpus, frame.allocation.jobs
    assert (frame.allocation.scheduler, job.source, job.id) == ("new", "new", "42")
    assert (gpu.fault, gpu.processes[0].kind, gpu.links[0].state) == ("failing", "compute", None)


def test_a_recording_that_was_never_closed_has_all_that_was_flushed(read):
    log = read(recorded(FRAMES, close=False))
    assert log.frames == FRAMES
    assert "cut off" in log.notes[0]


def test_a_recording_that_is_cut_anywhere_gives_its_first_frames(read):
    whole, counts = recorded(FRAMES), set()
    for length in range(0, len(whole), 3):
        try:
            frames = read(whole[:length]).frames
        except UserError:
            frames = []
        assert frames == FRAMES[: len(frames)]
        counts.add(len(frames))
    assert counts == {0, 1, 2, 3, 4}


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"version":1', '"version":2', "reads recordings of version 1, not 2"),
        ('"node":"n1"', '"node":5', "line 1 is damaged"),
        ('"time":2', '"time":1', "line 3 is damaged"),
        ('"time":2', '"time":NaN', "line 3 is damaged"),
        ('"pid":7', '"pid":"7"', "line 2 is damaged"),
        ('"read_at":2}]}\n', '"read_at":2}]}\n' + VERSION_1, "line 4: another recording begins"),
    ],
    ids=range(6),
)
def test_a_recording_that_cannot_be_read_is_named(read, old, new, problem):
    with pytest.raises(UserError, match=problem):
        read(VERSION_1.replace(old, new))


def test_groups_replace_a_recordings_jobs(read):
    (job,) = read(VERSION_1, groups=(frozenset({0}),)).frames[0].allocation.jobs
    assert (job.id, job.holds) == ("", (Hold("GPU-a"),))


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@given(st.data(), st.sampled_from([None, "x", -1, 1e400, 10**400, [], {}, [[]], True]))
def test_any_json_in_any_place_is_read_or_refused(tmp_path_factory, data, other):
    lines = [json.loads(line) for line in gzip.decompress(recorded(FRAMES)).splitlines()]
    parent, key = data.draw(st.sampled_from(list(places(lines))))
    parent[key] = other
    try:
        log = logs.read(tmp_path_factory.getbasetemp(), "\n".join(map(json.dumps, lines)))
    except UserError:
        return
    assert all(0 <= v < 1e20 for f in log.frames for gpu in f.gpus for v in gpu.values.values())


def test_the_recorder_hands_back_what_a_reader_will_get(read):
    odd = Frame(
        12,
        (Gpu(CARD, {"power_watts": 9, "in_no_known_unit": 1}, 12),),
        ALLOCATION._replace(cpus={"42": 8}),
        uptime=5,
        ranks=(RankSample(TaskSample(7, "running", cpu_seconds=1 / 3)),),
    )
    written = bytearray()
    recorder = Recorder(written.extend, ORIGIN)
    handed_back = [recorder.add(frame) for frame in (*FRAMES, odd)]
    recorder.close()
    assert handed_back == read(bytes(written)).frames != [*FRAMES, odd]


@pytest.mark.parametrize("outages", [[None, "hung", "hung"], ["hung", None, None]])
def test_only_an_outage_that_lasts_to_the_end_is_told(tmp_path, outages):
    with (path := tmp_path / "run.jsonl.gz").open("wb") as file:
        recorder = Recorder(file.write, ORIGIN)
        for time, outage in enumerate(outages):
            recorder.add(Frame(time, ()), outage)
        recorder.close()
    list(read_log(str(path), LogOptions(), remarks := Remarks())[1])
    assert remarks.outage == outages[-1]

"""Which rows make a frame, whose they are, and when."""

import re

import pytest

from gpumond.model.errors import UserError
from tests.support.logs import START, smi_log

POWER = "power_watts"


def by_gpu(gpu, t):
    return 50, 5, 100 * (gpu + 1)


def watts(log):
    return [[(gpu.card.index, gpu.values[POWER]) for gpu in frame.gpus] for frame in log.frames]


def poll(gpus):
    return [(gpu, 100 * (gpu + 1)) for gpu in gpus]


def no_index(text):
    return re.sub(r", (index|\d+)(?=, (name|NVIDIA))", "", text)


def without_line(text, number):
    lines = text.splitlines(keepends=True)
    return "".join(lines[: number - 1] + lines[number:])


def jobs(frame):
    return [(job.id, [hold.gpu for hold in job.holds]) for job in frame.allocation.jobs]


@pytest.mark.parametrize("gpus", [1, 2, 3, 8])
def test_with_no_index_the_pauses_show_how_many_gpus_take_turns(read, gpus):
    log = read(no_index(smi_log(by_gpu, gpus=gpus)))
    assert watts(log) == [poll(range(gpus))] * 10
    assert f"taken as {gpus} GPU" in log.notes[0]


def test_with_no_index_a_lost_row_spoils_one_poll_only(read):
    log = read(without_line(no_index(smi_log(by_gpu, gpus=4)), 9))
    assert watts(log) == [poll(range(4)), poll(range(3)), *[poll(range(4))] * 8]


@pytest.mark.parametrize(
    "text",
    [
        "util,power\n1,100\n1,200\n" * 6,
        "count,util,power\n" + "2,1,100\n2,1,200\n" * 6,
        "name,util,power\n" + "T4,1,100\nA10,1,200\n" * 6,
        "temp,util,power\n" + "40,1,100\n61,1,200\n" * 6,
    ],
    ids=["headers", "count", "models", "temperatures"],
)
def test_with_no_index_and_no_time_something_else_may_show_it(read, text):
    assert watts(read(text, interval=1)) == [poll(range(2))] * 6


def test_the_user_may_say_how_many_gpus_take_turns(read):
    log = read("util,power\n" + "1,100\n1,200\n1,300\n" * 2, interval=1, gpus=3)
    assert (watts(log), log.notes) == ([poll(range(3))] * 2, [])


@pytest.mark.parametrize("title", ["uuid", "gpu"])
def test_gpus_known_by_uuid_are_numbered_as_they_come(read, title):
    rows = "".join(f"{t},GPU-{name * 8},1,100\n" for t in range(2) for name in "ba")
    cards = [gpu.card for gpu in read(f"t,{title},util,power\n{rows}").frames[1].gpus]
    assert [(card.index, card.uuid) for card in cards] == [(0, "GPU-bbbbbbbb"), (1, "GPU-aaaaaaaa")]


@pytest.mark.parametrize("name", ["Tesla\u00a0T4", "Tesla  T4\0", "\x1b[32mTesla T4\x1b[0m"])
def test_a_models_name_is_the_same_however_it_was_pasted(read, name):
    (frame,) = read(f"t,index,name,util,power\n0,0,{name},1,100\n").frames
    assert frame.gpus[0].card.model == "Tesla T4"


def test_gpus_with_one_scrubbed_uuid_stay_apart(read):
    (frame,) = read("t,index,uuid,util,power\n0,0,GPU-0,1,100\n0,1,GPU-0,1,100\n").frames
    assert len({gpu.card.key for gpu in frame.gpus}) == 2


def test_a_lost_row_leaves_the_polls_in_step_and_the_job_whole(read):
    log = read(without_line(smi_log(by_gpu, gpus=3, seconds=3), 5))
    assert watts(log) == [poll([0, 1, 2]), poll([1, 2]), poll([0, 1, 2])]
    assert [jobs(frame) for frame in log.frames] == [[("", ["0", "1", "2"])]] * 3


def test_a_gpu_that_stays_away_leaves_the_job(read):
    log = read(smi_log(gpus=3) + smi_log(gpus=2, seconds=30, start=START + 10))
    assert jobs(log.frames[-1]) == [("", ["0", "1"])]


def test_polls_that_share_a_rounded_time_are_spread_out(read):
    text = re.sub(r":\d\d\.\d+", "", smi_log(seconds=180, step=20))
    assert read(text).times == [START + t for t in range(0, 180, 20)]


def test_a_run_whose_time_goes_back_follows_as_another_job(read):
    log = read(smi_log() + smi_log(start=START - 7200))
    assert len(log.times) == 20
    assert log.times == sorted(log.times)
    assert log.frames[9].allocation.jobs[0].run != log.frames[10].allocation.jobs[0].run
    assert log.notes == ["line 23: the time goes back, so another run begins"]


@pytest.mark.parametrize(("step", "runs"), [(1, 2), (600, 1)])
def test_a_hole_begins_another_job_unless_the_log_is_that_sparse(read, step, runs):
    shape = {"seconds": 3 * step, "step": step}
    log = read(smi_log(**shape) + smi_log(start=START + 3000, **shape))
    assert len({frame.allocation.jobs for frame in log.frames}) == runs


def test_a_clock_that_is_set_back_a_little_costs_those_rows(read):
    log = read(smi_log() + smi_log(start=START + 7))
    assert len(log.times) == len({*log.times}) == 18
    assert len({frame.allocation.jobs for frame in log.frames}) == 1
    early, tied = log.notes
    assert early == "line 23 is left out: it is older than the one before (and 1 more like it)"
    assert tied.startswith("line 27 has other readings for a GPU and time that came before")


@pytest.mark.parametrize(
    ("key", "problem"),
    [(lambda row: row[25], "sorted by GPU"), (lambda row: -int(row[17:19]), "newest rows come")],
)
def test_rows_in_another_order_are_refused(read, key, problem):
    header, *rows = smi_log(seconds=50).splitlines(keepends=True)
    with pytest.raises(UserError, match=rf"line \d+: the .*{problem}"):
        read("".join([header, *sorted(rows, key=key)]))


def test_a_time_that_stands_still_is_refused(read):
    with pytest.raises(UserError, match="the time has long stood still; --interval"):
        read("t,gpu,util,power\n" + "5,0,1,100\n" * 21_000)


def test_groups_are_jobs(read):
    groups = frozenset({0, 1}), frozenset({3})
    frame = read(smi_log(gpus=4), groups=groups).frames[0]
    assert jobs(frame) == [("", ["0", "1"]), ("", ["3"])]
    assert len({job.run for job in frame.allocation.jobs}) == 2
    with pytest.raises(UserError, match="--group names GPU 3, which the log does not have"):
        read(smi_log(gpus=3), groups=groups)


def test_a_log_may_name_jobs_and_phases(read):
    rows = "0,0,1,90,7,load\n0,1,1,90,,load\n1,0,1,90,7,train\n1,1,1,90,8,train\n"
    first, second = read("t,gpu,util,power,job_id,phase\n" + rows).frames
    assert (jobs(first), first.phase) == ([("7", ["0"])], "load")
    assert (jobs(second), second.phase) == ([("7", ["0"]), ("8", ["1"])], "train")


def test_nodes_are_never_mixed(read):
    text = "t,host,gpu,util,power\n0,a,0,1,100\n0,b,0,1,200\n1,a,0,1,100\n1,b,0,1,200\n"
    with pytest.raises(UserError, match="2 nodes: a, b; choose one with --node"):
        read(text)
    log = read(text, node="b")
    assert (log.origin.node, log.column(POWER)) == ("b", [200, 200])
    with pytest.raises(UserError, match="no row is of node c"):
        read(text, node="c")


def test_a_given_power_limit_fills_in_for_the_logs_own(read):
    log = read("t,gpu,util,power,power.limit\n0,0,1,90,[N/A]\n1,0,1,90,250\n", power_limit=300)
    assert log.column("power_limit_watts") == [300, 250]


LONG = smi_log(lambda gpu, t: (t % 100, gpu, 100 + gpu + t / 4), gpus=3, seconds=150)
ACROSS_BLOCKS = {
    "plain": LONG,
    "no index": no_index(LONG),
    "a lost row": without_line(LONG, 300),
    "no index and a lost row": without_line(no_index(LONG), 300),
    "rounded times": re.sub(r":\d\d\.\d{3},", ",", LONG),
    "an appended run": LONG + re.sub(r"(?m), [^,]*$", "", smi_log(start=START + 150)),
    "a gap": LONG + smi_log(gpus=3, seconds=60, start=START + 9000),
    "a step back": LONG + smi_log(gpus=3, seconds=90, start=START + 100) + LONG,
    "a bad time": LONG.replace("09:01:40", "09:61:40"),
    "a cut-off end": LONG[:-3],
}


@pytest.mark.parametrize("size", [2000, 2777, 5000])
@pytest.mark.parametrize("case", ACROSS_BLOCKS)
def test_where_a_block_ends_changes_nothing(read, monkeypatch, case, size):
    whole = read(ACROSS_BLOCKS[case])
    monkeypatch.setattr("gpumond.history.lines.BLOCK_SIZE", size)
    assert read(ACROSS_BLOCKS[case]) == whole

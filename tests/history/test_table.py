"""Logs in the shapes that nvidia-smi, scripts and spreadsheets give them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumond.model.errors import UserError
from gpumond.model.gpu import Card, Gpu
from tests.support import logs
from tests.support.logs import HEADER, START, smi_log

POWER, UTIL = "power_watts", "utilization_ratio"
LOG = smi_log()
ROWS = LOG.splitlines(keepends=True)[1:]
DMON = """\
#Date        Time         gpu    pwr  gtemp  mtemp     sm    mem   mclk   pclk     fb
#YYYYMMDD    HH:MM:SS     Idx      W      C      C      %      %    MHz    MHz     MB
 20260714    09:00:00       0    438     55      -     97     40   2619   1980   1000
 20260714    09:00:00       1    120     40      -      -      -   2619   1980      2
"""


def cells(line):
    return line.rstrip("\n").split(", ")


def rejoined(join):
    return "".join(join(cells(line)) + "\n" for line in LOG.splitlines())


def test_nvidia_smis_csv(read):
    log = read(LOG)
    assert (log.times, log.notes) == ([START + t for t in range(10)], [])
    values = {
        UTIL: 0.91,
        "memory_activity_ratio": 0.02,
        POWER: 602.25,
        "power_limit_watts": 700,
        "memory_used_bytes": 70123 * 2**20,
    }
    assert log.frames[2].gpus[1] == Gpu(Card(1, model="NVIDIA H200"), values, START + 2)


SHAPES = {
    "nounits": re.sub(r" (%|W|MiB)(?=[,\n])", "", LOG),
    "a header for each poll": re.sub(r"(?m)^(?=.*:0[1-9]\.000, 0,)", HEADER + "\n", LOG),
    "titles above": "GPU power and utilization of run 7\nstarted 09:00:00\n\n" + LOG,
    "a header behind a hash": "# " + LOG,
    "Excel's hint": "sep=,\n" + LOG,
    "empty rows": LOG.replace("\n", "\n,,,,,,,\n\n"),
    "empty columns": rejoined(lambda row: ",".join(["", *row, "", ""])),
    "pandas' row numbers": "".join(f"{n or ''},{s}\n" for n, s in enumerate(LOG.splitlines())),
    "a row of units": LOG.replace("[MiB]\n", "[MiB]\n,,,%,%,W,W,MiB\n"),
    "a code fence": f"```\n{LOG}```\n",
    "colours": LOG.replace(HEADER, f"\x1b[1m{HEADER}\x1b[0m"),
    "tabs": rejoined("\t".join),
    "bars": rejoined(lambda row: f"| {' | '.join(row)} |"),
    "quotes": rejoined(lambda row: ",".join(f'"{cell}"' for cell in row)),
    "each line in one cell": rejoined(lambda row: f'"{", ".join(row)}"'),
    "decimal commas": re.sub(r"(?<=\d)\.(?=\d)", ",", rejoined(";".join)),
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+ W)", r'"\1,\2"', LOG),
    "a comma before the milliseconds": re.sub(r"(:\d\d)\.", r"\1,", LOG),
    "date -Ins": re.sub(r"/07/14 (.{8})\.(...)", r"-07-14T\1,\g<2>000000+00:00", LOG),
    "reversed columns": rejoined(lambda row: ",".join(reversed(row))),
    "capitals": LOG.replace(HEADER, HEADER.upper()),
    "a script's header": "ts,gpu,name,util_pct,mem_util,power_w,limit_w,mem_mb\n" + "".join(ROWS),
    "a time that the header lacks": LOG.removeprefix("timestamp, "),
    "a time under a strange name": LOG.replace("timestamp", "Zeitpunkt"),
    "a time on the header too": LOG.replace("timestamp", "2026/07/14 09:00:00"),
    "a second time in front": re.sub(r"(?m)^2026/07/14 (.{8})", r"2026-07-14T\1Z,\g<0>", LOG),
    "a time on each poll's first row": re.sub(r"(?m)^.*\.003, ", "", LOG),
    "the time on lines of its own": re.sub(
        r"(?m)^(.*)\.000, |^.*\.003, |timestamp, ", lambda m: f"{m[1]}\n" if m[1] else "", LOG
    ),
    "date and time apart": LOG.replace("timestamp", "date,time").replace("/14 ", "/14,"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_another_shape_gives_the_same_frames(read, shape):
    assert SHAPES[shape] != LOG
    assert read(SHAPES[shape]) == read(LOG)


def test_columns_name_a_log_with_no_header(read):
    with pytest.raises(UserError, match=r"line 1 is no header: .* --columns"):
        read("".join(ROWS))
    assert read("".join(ROWS), columns=tuple(cells(HEADER))) == read(LOG)
    with pytest.raises(UserError, match="line 1 has 8 columns, but --columns names 3"):
        read("".join(ROWS), columns=("timestamp", "utilization.gpu", "power.draw"))


def test_columns_replace_a_header_that_is_not_understood(read):
    log = read("a,b,c,d,e,f,g,h\n" + "".join(ROWS), columns=tuple(cells(HEADER)))
    assert log.frames == read(LOG).frames


@pytest.mark.parametrize("title", ["timestamp", "utilization.gpu"])
def test_a_needed_column_that_is_missing_is_named(read, title):
    place = [cell.split()[0] for cell in cells(HEADER)].index(title)
    with pytest.raises(UserError, match=f"line 1: the header has no column {title}"):
        read(rejoined(lambda row: ", ".join(row[:place] + row[place + 1 :])))


def test_a_header_that_does_not_fit_is_named(read):
    with pytest.raises(UserError, match=r"line 2: the column power should hold .* 'NVIDIA H200'"):
        read("time,index,power,util,a,b,c,d\n" + "".join(ROWS))
    with pytest.raises(UserError, match="there are no readings after line 1"):
        read(HEADER + "\n")


def test_a_row_may_hold_every_gpu(read):
    log = read("t,load1,gpu0_util,gpu0_w,gpu1_util,gpu1_w\n0,3.5,10,100,20,200\n1,3,11,101,,201\n")
    assert (log.column(POWER, 0), log.column(UTIL, 1)) == ([100, 101], [0.2, None])
    assert not log.origin.dated


def test_dmon(read):
    log = read(DMON + DMON.replace("09:00:00", "09:00:05"))
    assert (log.times, log.notes) == ([START, START + 5], [])
    assert log.frames[0].gpus[0].values == {
        POWER: 438,
        "temperature_celsius": 55,
        UTIL: 0.97,
        "memory_activity_ratio": 0.4,
        "memory_clock_hertz": 2619e6,
        "sm_clock_hertz": 1980e6,
        "memory_used_bytes": 1000 * 2**20,
    }
    assert log.column(UTIL, 1) == [None, None]


def test_a_column_titled_used_is_not_utilization(read):
    with pytest.raises(UserError, match=r"has no column utilization\.gpu"):
        read("t,gpu,used,power\n0,0,40,100\n")


def test_dmon_with_no_date_or_no_time(read):
    timed = re.sub(r"(?m)^(.).{12}", r"\1", DMON)
    log = read(timed)
    assert (log.times, log.origin.dated) == ([9 * 3600], False)
    bare = re.sub(r"(?m)^(.).{11}", r"\1", timed) * 3
    assert (read(bare).times, read(bare, interval=5).times) == ([0, 1, 2], [0, 5, 10])
    assert "--interval" in read(bare).notes[0]


def test_lines_that_are_no_rows_are_counted(read):
    error = "slurmstepd says that the step was cancelled\n"
    log = read("".join([HEADER + "\n", *ROWS[:4], error, *ROWS[4:], error]))
    assert log.frames == read(LOG).frames
    assert log.notes == [f"line 6 is left out: {error.strip()!r} (and 1 more like it)"]


def test_a_row_of_totals_is_no_gpu(read):
    log = read(LOG + "Total,10,,1810,90,12095,14000,1402460\n")
    assert (log.frames, len(log.notes)) == (read(LOG).frames, 1)


def test_a_last_line_that_is_cut_anywhere_gives_no_wrong_value(read):
    whole = read(LOG).frames
    for lost in range(2, len(ROWS[-1])):
        log = read(LOG[:-lost])
        assert log.frames == [*whole[:-1], whole[-1]._replace(gpus=whole[-1].gpus[:1])]
        assert log.notes == ["line 21, the last, is cut off and left out"]


def test_an_appended_run_may_have_other_columns(read):
    more = "power.draw,timestamp,index,utilization.gpu\n" + "".join(
        f"{100 + n}, 2026/07/14 10:00:{n:02}.000, 0, 5\n" for n in range(50)
    )
    log = read(LOG + more)
    assert (log.column(POWER), log.notes) == ([*read(LOG).column(POWER), *range(100, 150)], [])


def test_an_impossible_value_is_dropped_and_named(read):
    gpu = read(LOG.replace("91 %", "4294967295 %", 1)).frames[0].gpus[1]
    assert (gpu.rejected, UTIL in gpu.values, gpu.values[POWER]) == ((UTIL,), False, 600.25)


def test_a_gpu_that_nvidia_smi_calls_lost_is_lost(read):
    log = read("t,index,util,power\n0,0,5,50\n1,0,[GPU is lost],[GPU is lost]\n")
    assert [frame.gpus[0].fault for frame in log.frames] == [None, "lost"]


def test_a_column_with_values_beats_one_without(read):
    log = read("t,utilization.gpu,power.draw,power.draw.instant\n0,5,[N/A],70\n", gpus=1)
    assert log.column(POWER) == [70]


def test_clock_reasons_are_joined_into_a_mask(read):
    reasons = "clocks_throttle_reasons.sw_power_cap,clocks_throttle_reasons.hw_thermal_slowdown"
    log = read(f"t,gpu,util,power,{reasons}\n0,0,5,50,Active,Active\n1,0,5,50,Not Active,Active\n")
    assert log.column("clock_reasons") == [0x44, 0x40]


def test_units_that_the_values_show_are_noted(read):
    log = read("t,gpu,util,power,mem_used\n0,0,0.5,250000,8589934592\n1,0,1,70000,8589934592\n")
    assert log.frames[0].gpus[0].values == {UTIL: 0.5, POWER: 250, "memory_used_bytes": 2**33}
    assert len(log.notes) == 3


def test_how_full_memory_is_is_not_taken_for_its_activity(read):
    rows = "".join(f"{t},0,100,120,75.0,30000,40000\n" for t in range(20))
    log = read("t,gpu,util,power,mem_util,mem_used,mem_total\n" + rows)
    assert {*log.column("memory_activity_ratio")} == {None}
    assert "mem_util is left out" in log.notes[0]


def test_the_number_of_gpus_is_limited(read):
    assert len(read(smi_log(gpus=256, seconds=1)).frames[0].gpus) == 256
    with pytest.raises(UserError, match="more GPUs than the limit of 256"):
        read(smi_log(gpus=257, seconds=1))


@given(
    st.sampled_from([LOG, DMON * 3, *SHAPES.values()]),
    st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 40), st.text(',;\n"# 0.:/-e\0', max_size=4))
    ),
)
def test_a_damaged_log_is_read_or_refused(tmp_path_factory, text, edits):
    for share, length, new in edits:
        place = int(share * len(text))
        text = text[:place] + new + text[place + length :]
    try:
        log = logs.read(tmp_path_factory.getbasetemp(), text)
    except UserError:
        return
    assert log.frames and log.times == sorted(log.times)


def test_rows_that_differ_only_in_time_and_power_keep_their_own(read):
    powers = "300", "N/A", "9e9", "310.5", "300"
    rows = (f"{START + t},0,{550 if t > 2 else 50},{p}\n" for t, p in enumerate(powers))
    log = read("timestamp,index,utilization.gpu,power.draw\n" + "".join(rows))
    assert [(frame.gpus[0].values, frame.gpus[0].rejected) for frame in log.frames] == [
        ({UTIL: 0.5, POWER: 300}, ()),
        ({UTIL: 0.5}, ()),
        ({UTIL: 0.5}, (POWER,)),
        ({POWER: 310.5}, (UTIL,)),
        ({POWER: 300}, (UTIL,)),
    ]


@pytest.mark.parametrize("rows", [30, 3000])  # in the file's first block, and beyond it
def test_dmon_appended_to_a_csv_log_keeps_each_meaning_of_mem(read, rows):
    csv = "timestamp,index,utilization.gpu,power.draw,mem\n" + "".join(
        f"2026/07/14 10:{n // 60:02}:{n % 60:02}.000, 0, 90, 300, 512\n" for n in range(rows)
    )
    dmon = "#Date Time gpu pwr sm mem\n#YYYYMMDD HH:MM:SS Idx W % %\n" + "".join(
        f" 20260714 11:00:{n:02} 0 250 80 40\n" for n in range(30)
    )
    frames = read(csv + dmon).frames
    first, last = frames[0].gpus[0].values, frames[-1].gpus[0].values
    assert len(frames) == rows + 30
    assert first == {UTIL: 0.9, POWER: 300, "memory_used_bytes": 512 * 2**20}
    assert last == {UTIL: 0.8, POWER: 250, "memory_activity_ratio": 0.4}

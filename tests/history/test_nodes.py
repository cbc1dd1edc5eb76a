"""Two nodes in one file are told apart in every format, and are never read as one."""

import json

import pytest

from gpumond.cli.main import main
from gpumond.model.errors import UserError
from gpumond.model.readings import POWER
from tests.support.logs import START

TIMES = range(0, 40, 5)
WATTS = {"a": 600, "b": 120}
BOX = (
    "{p}|   {g}  NVIDIA H100  On  | 00000000:0{g}:00.0 Off |   0 |\n"
    "{p}| N/A   41C    P0   {w}W / 700W |  19MiB / 81559MiB |    97%      Default |\n"
)
GPUSTAT = "{p}[{g}] H100 | 61°C,  97 %,  {w} / 700 W | 19 / 81559 MB |\n"
CSV = "timestamp, index, utilization.gpu [%], power.draw [W]\n"
ROW = "{p}{t}, {g}, 97 %, {w} W\n"
SERIES = "{t},DCGM_FI_DEV_GPU_UTIL,{g},LABELS,97\n{t},DCGM_FI_DEV_POWER_USAGE,{g},LABELS,{w}\n"


def log(row, header="", top="", prefix="", poll="", times=TIMES):
    """`poll` comes once for both nodes, and `top` for each."""
    lines = [header]
    for t in times:
        date = f"Tue Jul 14 09:{t // 60:02}:{t % 60:02} 2026"
        lines.append(poll.format(d=date))
        for node, watts in WATTS.items():
            names = {"n": node, "p": prefix.format(n=node), "t": START + t, "d": date, "w": watts}
            lines += [top.format(**names), *(row.format(g=g, **names) for g in (0, 1))]
    return "".join(lines)


def series(titles, cells):
    return log(SERIES.replace("LABELS", cells), f"timestamp,__name__,gpu,{titles},value\n")


def table(title, cell):
    return log("{t},{g},97,{w}," + cell + "\n", f"time,gpu,util,power,{title}\n")


LOGS = {
    **{
        f"boxes after {prefix}": log(BOX, top="{p}{d}\n", prefix=prefix)
        for prefix in ("{n}: ", "[{n}]:", "[{n}]<stdout>:", "[{n}] ")
    },
    "date, then pdsh": log(BOX, prefix="{n}: ", poll="{d}\n"),
    "gpustat": log(GPUSTAT, top="{n}   {d}  550.54\n"),
    "gpustat with labels": log(GPUSTAT, top="{p}{n}   {d}  550.54\n", prefix="task-{n}: "),
    "csv with labels": log(ROW, f"a: {CSV}b: {CSV}", prefix="{n}: "),
    "csv with labels under one header": log(ROW, CSV, prefix="{n}: "),
    "dmon": log(
        "{p}  {g}  {w}  97  5  0\n", "# gpu  pwr  sm  mem  enc\n", prefix="{n}: ", poll="{d}\n"
    ),
    "dcgmi": log("{p}GPU {g}  97  {w}\n", top="{p}{d}\n{p}#Entity  GPUTL  POWER\n", prefix="{n}: "),
    "a column that we know": table("machine", "{n}"),
    "another column": table("rack", "{n}"),
    "series by instance": series("instance", "{n}:9400"),
    "series by another label": series("rack", "{n}"),
    "series by the exporter's pod": series("UUID,pod", "GPU-{n}{g},{n}"),
}


@pytest.mark.parametrize("name", LOGS)
def test_each_node_is_read_alone(read, name):
    with pytest.raises(UserError, match="2 nodes: a, b; choose one with --node"):
        read(LOGS[name])
    for node, watts in WATTS.items():
        one = read(LOGS[name], node=node)
        assert one.times == [START + t for t in TIMES]
        assert one.column(POWER, 0) == one.column(POWER, 1) == [watts] * len(TIMES)


@pytest.mark.parametrize("form", [table, series])
def test_uuids_alone_tell_nodes_apart_as_a_guess(read, form):
    one = read(form("uuid", "GPU-{n}{g}"), node="GPU-b0")
    assert one.column(POWER, 1) == [120] * len(TIMES)
    assert "a guess" in one.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        log(ROW, CSV),
        log(ROW, CSV, times=range(70)),
        log(BOX, top="{d}\n"),
        series("instance", "localhost:9400"),
    ],
    ids=["csv", "csv each second", "boxes", "series"],
)
def test_nodes_that_nothing_tells_apart_are_refused(read, text):
    with pytest.raises(UserError, match="two readings for one time"):
        read(text)


def test_a_numa_node_is_no_node(read):
    rows = "".join(f"{t},{g},97,600,{g}\n" for t in TIMES for g in (0, 1))
    assert len(read(f"time,gpu,util,power,numa_node\n{rows}").frames[0].gpus) == 2


def test_one_label_with_readings_is_one_node(read):
    text = log(ROW, f"a: {CSV}", prefix="{n}: ").replace("b: ", "b: step ").replace(", 97 %, 1", "")
    one = read(text)
    assert (one.origin.node, one.column(POWER)) == (None, [600] * len(TIMES))


def test_a_report_is_the_same_from_one_file_and_from_one_for_each_node(tmp_path, capsys):
    header, *rows = table("host", "{n}").splitlines(keepends=True)
    reports = []
    for parts in ["ab"], ["a", "b"]:
        for nodes in parts:
            (tmp_path / nodes).write_text(header + "".join(r for r in rows if r[-2] in nodes))
        assert main(["report", "--json", *(str(tmp_path / nodes) for nodes in parts)]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    assert reports[0] == reports[1]
    assert reports[0]["nodes"] == ["a", "b"]


def test_files_of_two_nodes_with_one_name_are_refused(tmp_path, capsys):
    for node, watts in WATTS.items():
        rows = "".join(f"{START + t},localhost,0,97,{watts}\n" for t in range(100))
        (tmp_path / node).write_text(f"time,host,gpu,util,power\n{rows}")
    assert main(["report", str(tmp_path)]) == 2
    assert "(120 W and 600 W)" in capsys.readouterr().err


def test_readings_with_no_label_are_not_dropped_in_silence(tmp_path, capsys):
    text = log(BOX, top="{p}{d}\n", prefix="{n}: ", times=range(120))
    (path := tmp_path / "job.out").write_text(text.replace("b: ", "", 300))
    assert main(["analyze", str(path), "--node", "a"]) == 0
    assert "lines with no label are left out" in capsys.readouterr().out

"""The logs of gpustat, nvidia-smi's boxes, DCGM and Weights & Biases, as each tool writes them."""

import json

import pytest

from gpumond.model.errors import UserError
from gpumond.model.readings import LIMIT, MEMORY_ACTIVITY, MEMORY_USED, MIB, POWER, UTILIZATION
from tests.support.logs import START

POLLS = 0, 5, 10
CHATTER = "2026-07-14 03:00:00 INFO step 3, gpu util 12, time 4 | loss 0.3\n"


def util(gpu, t):
    return 10 * gpu + t + 20


def watts(gpu, t):
    return 100 * gpu + t + 200


def date(t):
    return f"Tue Jul 14 09:00:{t:02} 2026"


def polls(top, row, bottom="", gpus=(0, 1)):
    return "".join(
        top(t) + "".join(row(g, t).format(g=g, u=util(g, t), w=watts(g, t)) for g in gpus) + bottom
        for t in POLLS
    )


def gpustat(row, top="node1    {}  550.54.15\n"):
    return polls(lambda t: top.format(date(t)), lambda g, t: row)


def box(rows):
    tables = (
        "|  0    1   0   0  |     19MiB / 40192MiB | 42      0 |  3   0    2    0    0 |\n"
        "|    0   N/A  N/A      1439      C   python                       1370MiB |\n"
    )
    return polls(
        lambda t: f"{date(t)}       \n+---+\n| NVIDIA-SMI 1 |\n", lambda g, t: rows, tables
    )


def series(line, header="", nodes=("node1",)):
    """One whole series after another, as a range query gives them."""
    metrics = {"DCGM_FI_DEV_POWER_USAGE": watts, "DCGM_FI_DEV_GPU_UTIL": util}
    return header + "".join(
        line.format(t=START + t, m=metric, g=g, n=node, v=value(g, t))
        for node in nodes
        for metric, value in metrics.items()
        for g in (1, 0)
        for t in POLLS
    )


def wandb(t, form="system.gpu.{}.{}"):
    values = {"gpu": util, "powerWatts": watts, "memoryAllocated": watts}
    return {form.format(g, name): value(g, t) for g in (0, 1) for name, value in values.items()}


def as_csv(rows):
    titles = [*{title: 0 for row in rows for title in row}]
    lines = [titles, *([row.get(title, "") for title in titles] for row in rows)]
    return "".join(",".join(f'"{cell}"' for cell in line) + "\n" for line in lines)


def gpustat_json(t):
    gpus = [
        {"index": g, "utilization.gpu": util(g, t), "power.draw": watts(g, t), "memory.total": 9}
        for g in (0, 1)
    ]
    return {"hostname": "node1", "query_time": f"2026-07-14T09:00:{t:02}.000000", "gpus": gpus}


ROW = "[{g}] NVIDIA A30 | 41°C,  30 %, {u} % (E:   7 %  D:   8 %),  {w} / 400 W |  19 / 245 MB |\n"
NEW_BOX = (
    "|   {g}  NVIDIA H100 80GB HBM3          On  |   00000000:1{g}:00.0 Off |          0 |\n"
    "| N/A   41C    P0       {w}W /  700W |   19MiB /  81559MiB |     {u}%      Default |\n"
    "|                                    |                     |              Disabled |\n"
)
DCGMI = "#Entity   DVNAM         GPUTL     POWER     PCITX     \nID                   W    \n"
DCGMI_ROW = (
    "GPU {g}     NVIDIA A30    {u}    {w}.000   12345...  \nGPU-I 0   N/A  N/A  1.000  0  \n"
)
ONE_A_ROW = "{t},{m},{g},{n},{v}\n", "timestamp,__name__,gpu,Hostname,value\n"
SCRAPED = '{m}{{gpu="{g}",device="nvidia{g}",modelName="NVIDIA A30",Hostname="{n}"}} {v} {t}000\n'
DISPLAYS = {
    "gpustat -a": gpustat(ROW + " └─   100 (  99%, 1GB): python train.py\n"),
    "gpustat, no names": gpustat("[{g}]  41°C, {u} %,  {w} W |  19 / 245 MB\n"),
    "old gpustat": gpustat(ROW.replace("°", "'"), top="node1  {}\n"),
    "gpustat -i on a terminal": gpustat(
        ROW.replace(" %", " %\x1b(B\x1b[m").replace("\n", "\x1b[K\r\n"),
        top="\x1b[J\x1b[1;1H\x1b[1m\x1b[37mnode1 \x1b[0;10m  {}  \x1b[1m550.54\x1b[m\x1b[K\r\n",
    ),
    "gpustat under date": gpustat(ROW, top="=== {} ===\n"),
    "gpustat --json": "".join(json.dumps(gpustat_json(t), indent=4) + "\n" for t in POLLS),
    "nvidia-smi": box(NEW_BOX),
    "old nvidia-smi": box(
        "|   {g}  Tesla K80           Off  | 0000:0{g}:04.0     Off |          N/A |\n"
        "|ERR!   30C    P8   {w}W /  N/A |  Not Supported |    {u}%   E. Process |\n"
    ),
    "nvidia-smi under srun -l": "".join("0: " + line for line in box(NEW_BOX).splitlines(True)),
    "nvidia-smi after a bar": box(NEW_BOX).replace("Tue", " 50%|##  | 5/10 [00:01<00:01]Tue"),
    "dcgmi dmon": polls(lambda t: f"{date(t)}\n{DCGMI}", lambda g, t: DCGMI_ROW),
    "old dcgmi dmon through ts": polls(
        lambda t: "# Entity  GRACT  POWER\n      Id          W\n",
        lambda g, t: f"{START + t}.00{1 - g}     GPU {g}  {util(g, t) / 100}  {{w}}\n",
        gpus=(1, 0),
    ),
    "dcgm-exporter": series(SCRAPED),
}
TABLES = {
    "one a row": series(*ONE_A_ROW),
    "labels in one cell": series(
        "{m};{{'gpu': '{g}', 'job': 'dcgm'}};{t};{v}\n", "metric;labels;time;value\n"
    ),
    "wandb history": as_csv(
        [{"_runtime": 1, "_timestamp": START + t, **row} for t in POLLS for row in (wandb(t), {})]
    ),
    "wandb history in snake case": as_csv(
        [{"timestamp": START + t, **wandb(t)} for t in POLLS]
    ).replace("powerWatts", "power_watts"),
    "wandb-events.jsonl": "".join(
        json.dumps({**wandb(t), "_timestamp": START + t}) + "\n" for t in POLLS
    ),
    "wandb export": as_csv(
        [
            {"Wall Time": START + t, **wandb(0, "a-1 - system/gpu.{}.{}__MIN")}
            | wandb(t, "a-1 - system/gpu.{}.{}")
            for t in POLLS
        ]
    ),
}


def check(log):
    assert log.times == [START + t for t in POLLS]
    for gpu in 0, 1:
        assert log.column(UTILIZATION, gpu) == pytest.approx([util(gpu, t) / 100 for t in POLLS])
        assert log.column(POWER, gpu) == [watts(gpu, t) for t in POLLS]
        assert log.column(MEMORY_ACTIVITY, gpu) == [None] * 3


@pytest.mark.parametrize("name", DISPLAYS | TABLES)
def test_a_tools_log_is_read(read, name):
    check(read((DISPLAYS | TABLES)[name]))


@pytest.mark.parametrize("name", DISPLAYS)
def test_a_display_is_found_in_a_jobs_output(read, name):
    check(read(CHATTER.join(["", *DISPLAYS[name].splitlines(True)])))


def test_the_logger_beats_one_box_far_above_it(read):
    first = box(NEW_BOX).partition(date(5))[0]
    log = read(first + ("x" * 999 + "\n") * 70 + gpustat(ROW))
    check(log)
    assert (log.origin.node, log.column(LIMIT)) == ("node1", [400] * 3)
    assert log.column(MEMORY_USED) == [19 * MIB] * 3


@pytest.mark.parametrize(
    ("name", "end"),
    [("gpustat -a", "31"), ("nvidia-smi", "  4"), ("dcgmi dmon", " 31"), ("one a row", ",no")],
)
def test_a_value_that_is_cut_off_is_not_read(read, name, end):
    text = (DISPLAYS | TABLES)[name]
    log = read(text[: text.rindex(end) + len(end)])
    for gpu in 0, 1:
        assert {*log.column(POWER, gpu)} <= {watts(gpu, t) for t in POLLS}
        assert {round(u * 100) for u in log.column(UTILIZATION, gpu) if u} <= {*range(20, 41)}
    assert "cut off" in log.notes[-1]


def test_a_log_that_starts_in_mid_poll_loses_only_that_poll(read):
    assert read(gpustat(ROW).partition("\n")[2]).times == [START + 5, START + 10]


def test_readings_that_a_tool_lacks_are_absent(read):
    log = read(box(NEW_BOX.replace("{w}W /  700W", "ERR! / 700W").replace("{u}%", "N/A")))
    assert (log.column(POWER), log.column(UTILIZATION)) == ([None] * 3, [None] * 3)
    assert (log.column(LIMIT), log.frames[0].gpus[1].card.model) == (
        [700] * 3,
        "NVIDIA H100 80GB HBM3",
    )
    lost = "[1] ((GPU is lost)) |  ?°C,   ? % |     ? /     ? MB | (Not Supported)\n"
    log = read(gpustat("[{g}] A30 | ??°C,  {u} % |  19 / 245 MB |\n" + lost))
    assert (log.column(POWER)[0], log.frames[0].gpus[1].fault) == (None, "lost")


def test_one_of_several_nodes_or_runs_is_chosen(read):
    nodes = series(*ONE_A_ROW, nodes=("node1", "node2"))
    runs = as_csv(
        [
            {"Wall Time": START + t, **wandb(t * same, run + " - system/gpu.{}.{}")}
            for t in POLLS
            for same, run in enumerate(["node1", "node2"])
        ]
    )
    for text in nodes, runs:
        with pytest.raises(UserError, match="node1, node2; choose one with --node"):
            read(text)
        check(read(text, node="node2"))


def test_a_date_above_a_whole_run_is_not_each_polls_time(read):
    log = read(f"{date(0)}\n{DCGMI}" + DCGMI_ROW.format(g=0, u=5, w=90) * 100)
    assert (log.times[-1], log.origin.dated) == (99, False)


def test_utilization_alone_is_read(read):
    assert read("utilization.gpu [%]\n3 %\n4 %\n", interval=1).column(UTILIZATION) == [0.03, 0.04]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("time,index,power.draw,fan.speed\n5,0,300,40\n6,0,310,40\n", "no column utilization"),
        ("5,0,300.5\n5,1,310.5\n1005,0,300.5\n1005,1,310.5\n", "holds utilization"),
        ("#Entity   POWER\nID   W\nGPU 0   1.000\n", "dcgmi dmon -e 203"),
        (series(*ONE_A_ROW).replace("GPU_UTIL", "GPU_TEMP"), "export DCGM_FI_DEV_GPU_UTIL"),
        ("_runtime,system.gpu.0.powerWatts\n1,300\n", r"\(powerwatts\) hold no utilization"),
        (CHATTER * 3, "begins no log"),
        (gpustat(ROW, top=""), "no times.*--interval"),
        (f"{date(0)}\n" + gpustat(ROW, top="") * 4, "no times.*--interval"),
        ("# gpu pid type sm mem enc dec command\n 0 77 C 9 1 - - python\n", "pmon"),
    ],
)
def test_a_refusal_hints_only_at_what_can_work(read, text, problem):
    with pytest.raises(UserError, match=problem) as error:
        read(text)
    assert "--columns" not in str(error.value)


def test_a_column_that_may_be_utilization_gets_the_hint(read):
    with pytest.raises(UserError, match="--columns can name it"):
        read("time,index,power,auslastung\n5,0,300,40\n6,0,310,90\n")


def test_an_export_with_no_rows_is_called_empty(read):
    with pytest.raises(UserError, match="there are no readings after line 1"):
        read("timestamp,metric_name,gpu_id,Hostname,value\n\n")

"""What a log says of a failed GPU is in its frames."""

import json

import pytest

from gpumond.cli.main import main
from tests.support.logs import START

HEADER = "timestamp,index,pci.bus_id,utilization.gpu,power.draw,temperature.gpu\n"
XID = "NVRM: Xid (PCI:0000:0b:00): 79, pid=7, name=python, GPU has fallen off the bus.\n"
UNABLE = "Unable to determine the device handle for "


def log(late="{t},1,00000000:0B:00.0,97,600,60\n", once=""):
    """From the second 100 on, GPU 1's row is `late`. `once` comes at that time."""
    lines = [HEADER]
    for t in range(0, 200, 10):
        row = late if t >= 100 else "{t},1,00000000:0B:00.0,97,600,60\n"
        lines += [once * (t == 100), f"{START + t},0,00000000:0A:00.0,97,600,60\n"]
        lines.append(row.format(t=START + t))
    return "".join(lines)


def without_bus(text):
    return text.replace("pci.bus_id", "slot")


def last(read, text):
    return {gpu.card.index: gpu for gpu in read(text).frames[-1].gpus}


def xids(result):
    return [(g.card.index, *x) for frame in result.frames for g in frame.gpus for x in g.xids]


@pytest.mark.parametrize(
    ("late", "fault"),
    [
        (
            f"{UNABLE}GPU 0000:0B:00.0: GPU is lost.  Reboot the system to recover this GPU\n",
            "lost",
        ),
        (f"{UNABLE}GPU1: 0000:0B:00.0: Unknown Error\n", "failing"),
        ("NVRM: GPU 0000:0b:00.0: GPU has fallen off the bus.\n", "lost"),
        ("{t},1,00000000:0B:00.0,[GPU requires reset],[N/A],[N/A]\n", "reset_needed"),
        ("{t},1,00000000:0B:00.0,[Unknown Error],[N/A],60\n", "failing"),
        ("{t},1,00000000:0B:00.0,0,ERR!,ERR!\n", "failing"),
        ("{t},1,00000000:0B:00.0,97,ERR!,60\n", None),
    ],
)
@pytest.mark.parametrize("form", [str, without_bus])
def test_a_fault_is_its_gpus(read, late, fault, form):
    gpus = last(read, form(log(late)))
    assert (gpus[0].fault, gpus[1].fault, gpus[1].rejected) == (None, fault, ())


def test_a_fault_ends_when_readings_come_back(read):
    assert last(read, log(once=f"{UNABLE}GPU1: 0000:0B:00.0: Unknown Error\n"))[1].fault is None


@pytest.mark.parametrize("late", ["", "{t},1,00000000:0B:00.0,[N/A],[N/A],[N/A]\n"])
def test_a_gpu_whose_readings_stop_is_unread_and_has_no_fault(read, late):
    gpu = last(read, log(late))[1]
    assert (gpu.read_at, gpu.fault) == (None, None)


@pytest.mark.parametrize(
    "text",
    [
        log(once=XID),
        log(once=f"Jul 14 09:01:40 n1 kernel: {XID}"),
        "Tue Jul 14 08:00:00 2026\n" + log(once=XID),
        log() + f"[Tue Jul 14 09:01:40 2026] {XID}",
    ],
    ids=["plain", "syslog", "long after date", "dmesg at the end"],
)
def test_a_kernels_xid_is_its_gpus(read, text):
    assert xids(read(text)) == [(1, 79, START + 100)]


@pytest.mark.parametrize(
    ("metric", "before", "after"),
    [
        ('DCGM_FI_DEV_XID_ERRORS{gpu="0"', 0, 48),
        ('DCGM_EXP_XID_ERRORS_COUNT{gpu="0",xid="48"', 0, 1),
    ],
)
def test_an_xid_series_counts_once(read, metric, before, after):
    text = "".join(
        f'DCGM_FI_DEV_GPU_UTIL{{gpu="0"}} 97 {START + t}000\n'
        f"{metric}}} {after if t >= 2 else before} {START + t}000\n"
        for t in range(5)
    )
    assert xids(read(text)) == [(0, 48, START + 2)]


@pytest.mark.parametrize("command", ["analyze", "report"])
@pytest.mark.parametrize("line", [XID, "Failed to initialize NVML: Unknown Error\n"])
def test_a_failure_of_no_known_gpu_is_no_all_clear(tmp_path, capsys, command, line):
    (path := tmp_path / "gpu.csv").write_text(without_bus(log(once=line)))
    assert main([command, str(path), "--json"]) == 0
    assert line.strip() in " ".join(json.loads(capsys.readouterr().out)["unchecked"])

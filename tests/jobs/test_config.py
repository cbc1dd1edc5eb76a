import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumond.host.slurm_jobs import job_in
from gpumond.jobs.slurm import config as slurm_config
from gpumond.jobs.slurm.config import find_config
from gpumond.jobs.slurm.gres import devices_of, number
from gpumond.jobs.slurm.mapping import read_mapping
from gpumond.model.gpu import MigInstance
from gpumond.model.job import Hold, Job
from tests.support.slurm_node import gpu, write

CONF = """\
ClusterName=Tiger  # NodeName=wrong
include %c/nodes.conf
slurmdspooldir = "/spool/%n-%h"
PrologFlags=Alloc,\\
Contain
"""
NODES = "NodeName=DEFAULT Gres=gpu:a100:4(S:0-1)\nNodeName=n[01-03] NodeHostname=host[5-7]\n"


@pytest.fixture
def etc(bare, monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(["", "host6.example", "", "", ""]))
    write(bare.root / "slurm.conf", CONF)
    write(bare.root / "tiger/nodes.conf", NODES)
    return bare.root


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_this_node_is_found_by_its_host_name(etc, encoding, newline):
    (etc / "slurm.conf").write_text(CONF, encoding, newline=newline)
    found = find_config()
    assert (found.node, found.spool, found.has_extern_step) == ("n02", "/spool/n02-host6", True)
    assert found.node_gres == "gpu:a100:4(S:0-1)"


def test_a_name_is_obeyed_but_a_hint_only_if_slurm_knows_it(etc, monkeypatch):
    assert [find_config(hint="n03").node, find_config(hint="pretty").node] == ["n03", "n02"]
    monkeypatch.setenv("SLURMD_NODENAME", "n01")
    assert [find_config().node, find_config("dynamic").node] == ["n01", "dynamic"]


def test_the_usual_places_come_before_the_prefix_of_scontrol(etc, monkeypatch):
    monkeypatch.delenv("SLURM_CONF")
    monkeypatch.setattr(slurm_config, "USUAL_CONFS", [etc / "none", etc / "cache/slurm.conf"])
    assert find_config().conf is None
    assert write(etc / "etc/slurm.conf") == find_config().conf
    assert write(etc / "cache/slurm.conf") == find_config().conf


CAPS = "/dev/nvidia-caps/nvidia-cap"
TYPES = "Name=gpu Type=A100 File=/dev/nvidia[0-1]\nName=gpu Type=v100 File=/dev/nvidia[2-3]"
REVERSED = [gpu(index, minor=3 - index) for index in range(4)]


@pytest.mark.parametrize(
    ("gres", "node_gres", "expected"),
    [
        ("", "", "0123"),
        ("AutoDetect=nvml", "gpu:4", "0123"),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-3]", "gpu:4", "0123"),
        ("AutoDetect=nvml", "gpu:a100:no_consume:2,shard:8", "23"),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[1,3]", "gpu:2", "02"),
        ("AutoDetect=nvidia", "gpu:4", "3210"),
        ("Name=gpu File=/dev/nvidia[0-3]", "gpu:4", "3210"),
        ("Name=gpu File=/dev/nvidia2\nName=gpu File=/dev/nvidia[0,9]", "gpu:3", "13?"),
        ("NodeName=n02 AutoDetect=off Name=gpu File=/dev/nvidia[0-1]\nAutoDetect=nvml", "", "32"),
        ("NodeName=n01 Name=gpu File=/nvidia0\nNodeName=n0[2-3] Name=gpu File=/nvidia1", "", "2"),
        ("Name=gpu File=/dev/tty[0-3]", "gpu:4", "0123"),
        (TYPES, "gpu:a100:2,gpu:V100:2", "3210"),
        (TYPES, "gpu:v100:2,gpu:a100:2", "1032"),
        (TYPES, "gpu:v100:1,gpu:a100:1", "13"),
        (TYPES, "gpu:v100:1,gpu:a100:2,gpu:v100:1", "1032"),
        (TYPES, "gpu:3", "321"),
        (f"AutoDetect=nvml\n{TYPES}", "gpu:v100:2,gpu:a100:2", "0123"),
    ],
)  # fmt: skip
def test_slurm_indexes_follow_gres_conf(etc, gres, node_gres, expected):
    write(etc / "gres.conf", gres)
    devices = number(find_config()._replace(node_gres=node_gres), devices_of(REVERSED), "").devices
    assert "".join(str(device.nvml_index) if device else "?" for device in devices) == expected


@pytest.mark.parametrize(
    ("version", "split", "expected"),
    [
        ((23, 2, 7), (0,), "1 2 3 0.1 0.2"),
        ((26, 5, 3), (0, 2), "1 3 2.1 2.2 0.1 0.2"),
        (None, (0, 2), "1 3 2.1 2.2 0.1 0.2"),
        ((23, 2, 6), (0,), "0.2 1 0.1 2 3"),
        ((22, 5, 8), (0, 2), "2.2 0.2 2.1 1 0.1 3"),
    ],
)
def test_the_place_of_detected_mig_instances_depends_on_slurms_version(
    etc, version, split, expected
):
    """NVML lists instance 2 before 1, and the minors run against its indexes."""
    write(etc / "gres.conf", "AutoDetect=nvml")
    gpus = [gpu(i, minor=3 - i, instances=(2, 1) if i in split else ()) for i in range(4)]
    numbering = number(find_config()._replace(node_gres=""), devices_of(gpus), "", version)
    assert " ".join(device.name for device in numbering.devices) == expected


def test_mig_instances_listed_by_hand_are_found_by_their_capabilities(etc):
    table = "gpu0/gi1/access 12\ngpu0/gi1/ci0/access 13\ngpu0/gi2/access 21\n"
    table += "gpu0/gi2/ci0/access 22\n"
    write(etc / "proc/driver/nvidia-caps/mig-minors", table)
    lines = [f"Name=gpu MultipleFiles=/dev/nvidia0,{CAPS}{n},{CAPS}{n + 1}" for n in (21, 12)]
    write(etc / "gres.conf", "\n".join(lines))
    devices = number(
        find_config(), devices_of([gpu(0, instances=(1, 2))]), str(etc / "proc")
    ).devices
    assert [device.hold.mig_uuid for device in devices] == ["MIG-0-2", "MIG-0-1"]


def test_each_compute_instance_is_a_gpu_to_slurm(etc):
    halves = tuple(MigInstance(1, f"MIG-{ci}", compute_instance=ci) for ci in (1, 0))
    devices = devices_of([gpu(0)._replace(instances=halves)])
    write(
        etc / "proc/driver/nvidia-caps/mig-minors", "gpu0/gi1/ci0/access 13\ngpu0/gi1/ci1/access 14"
    )
    by_hand = [f"Name=gpu MultipleFiles=/dev/nvidia0,{CAPS}12,{CAPS}{n}" for n in (13, 14)]
    for gres in "AutoDetect=nvml", "\n".join(by_hand):
        write(etc / "gres.conf", gres)
        numbering = number(find_config(), devices, str(etc / "proc"))
        assert [device.hold.mig_uuid for device in numbering.devices] == ["MIG-0", "MIG-1"]


def test_mapping_files_of_both_kinds(tmp_path):
    files = {"0": "7\r\n8\n7\n", "1.2": "9", "MIG-1-1": "\ufeff10 1000\n", "1.1": "99", "x": "99"}
    for name, text in (files | {"2": "", "3": "a b c\n\x1b[m\n"}).items():
        write(tmp_path / name, text)
    devices = devices_of([gpu(0, minor=3), gpu(1, instances=(1, 2)), gpu(2), gpu(3, minor=0)])
    assert read_mapping(tmp_path, devices) == {
        "7": Job("7", (Hold("GPU-0"),)),
        "8": Job("8", (Hold("GPU-0"),)),
        "9": Job("9", (Hold("GPU-1", "MIG-1-2"),)),
        "10": Job("10", (Hold("GPU-1", "MIG-1-1"),), uid=1000),
    }


def test_the_first_job_in_a_cgroup_path_counts():
    nested = "0::/../x/slurmstepd.scope/job_7/step_0/user/task_0/slurmstepd.scope/job_8"
    assert job_in(nested) == "7"
    assert job_in("0::/system.slice/slurmstepd.scope/system") is None
    assert job_in("0::/kubepods/job_7") is None


WORDS = (
    "NodeName= Name=gpu Name=shard File= MultipleFiles= Gres= gpu: include AutoDetect= slurm.conf"
)
PIECES = [
    *WORDS.split(),
    "/dev/nvidia",
    CAPS,
    "host6",
    "job_",
    "/slurm/uid_1/",
    *'[]-,:("\\#\0 \n01²',
]


@given(text=st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_file_is_survived(tmp_path_factory, text):
    folder = tmp_path_factory.getbasetemp() / "fuzz"
    for name in "slurm.conf", "gres.conf", "0":
        write(folder / name, text)
    devices = devices_of(REVERSED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        numbering = number(find_config("host6"), devices, "")
    assert set(numbering.devices) <= {None, *devices}
    assert all(job.isprintable() for job in read_mapping(folder, devices))
    assert (job_in(text) or "0").isdecimal()

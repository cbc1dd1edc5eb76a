"""Builds the node's disk, with release 0.1 installed and today's package beside it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from tests.support import standin
from tests.support.prometheus import ROOT

HERE = Path(__file__).parent
RELEASE = "1efb8c0"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
IDLE = dict.fromkeys(("utilization", "memory_activity", "sm_activity", "encoder", "decoder"), 0)
IDLE |= {"power_mw": 70_000, "memory_mib": 0}


def run(*command, **options):
    subprocess.run(command, check=True, timeout=900, **options)


def manual(heading):
    """The blocks of commands under a heading of the manual."""
    return _commands((ROOT / "docs/install.md").read_text(), heading)


def _commands(page, heading):
    return re.findall(r"```sh\n(.*?)```", page.split(f"## {heading}\n")[1], re.DOTALL)


def chroot(tree, script):
    """With no network. Returns the output."""
    command = "unshare", "--net", "chroot", tree, "bash", "-ec", script
    done = subprocess.run(command, env={"PATH": SYSTEM_PATH}, capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
    return done.stdout


def build(folder, debian, package):
    tree = folder / "tree"
    run("cp", "--archive", debian, tree)
    run("cp", "--recursive", "--remove-destination", "--no-target-directory", HERE / "root", tree)
    run("systemctl", f"--root={tree}", "enable", "hardware", "agent", "slurmctld", "slurmd")
    add_driver(tree)
    add_release(tree, folder)
    shutil.copy(package, tree / "root")
    run("mkfs.ext4", "-q", "-d", tree, folder / "disk.img", "3G")


def add_driver(tree):
    home = tree / "opt/standin"
    home.mkdir()
    nvml = standin.StandIn(home, gpus=4, **IDLE)
    nvml.set(standin.DRIVER, opens_nodes=1)
    shutil.copy(standin.__file__, home)
    shutil.copy(Path(nvml.variables["LD_LIBRARY_PATH"], "libnvidia-ml.so.1"), tree / "usr/lib")
    run("chroot", tree, "ldconfig")


def add_release(tree, folder):
    """By its own manual, up to starting it. In a chroot, as pip takes minutes under emulation."""
    clone, python = folder / "clone", folder / "python"
    run("git", "clone", "--quiet", "--no-checkout", ROOT, clone)
    run("git", "checkout", "--quiet", RELEASE, cwd=clone)
    pack, install = _commands((clone / "docs/install.md").read_text(), "The service")[:2]
    run("/usr/bin/python3", "-m", "venv", python)  # the node's version, as that manual asks
    run("bash", "-ec", pack, cwd=clone, env=os.environ | {"PATH": f"{python}/bin:{SYSTEM_PATH}"})
    shutil.copy(clone / "gpumond.tar", tree / "root")
    chroot(tree, f"cd /root\n{install.partition('systemctl ')[0]}systemctl enable gpumond")

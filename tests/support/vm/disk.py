"""Builds the node's disk, with release 0.2.0 installed and today's package beside it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import standin
from tests.support.prometheus import ROOT

HERE = Path(__file__).parent
RELEASE = "055f141"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
IDLE = dict.fromkeys(("utilization", "memory_activity", "sm_activity", "encoder", "decoder"), 0)
IDLE |= {"power_mw": 70_000, "memory_mib": 0}


def run(*command, **options):
    subprocess.run(command, check=True, timeout=900, **options)


def manual(heading):
    """The blocks of commands under a heading of the manual."""
    page = (ROOT / "docs/install.md").read_text()
    return re.findall(r"```sh\n(.*?)```", page.split(f"## {heading}\n")[1], re.DOTALL)


def chroot(tree, script):
    """With no network. Returns the output."""
    command = "unshare", "--net", "chroot", tree, "bash", "-ec", script
    done = subprocess.run(command, env={"PATH": SYSTEM_PATH}, capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
    return done.stdout


def lay_out(tree, debian, *overlays):
    """A copy of `debian` with the agent and four stand-in GPUs."""
    run("cp", "--archive", debian, tree)
    for overlay in HERE / "root", *overlays:
        run("cp", "--recursive", "--remove-destination", "--no-target-directory", overlay, tree)
    run("systemctl", f"--root={tree}", "enable", "hardware", "agent")
    add_driver(tree)


def build(folder, debian, package):
    tree = folder / "tree"
    lay_out(tree, debian)
    run("systemctl", f"--root={tree}", "enable", "slurmctld", "slurmd")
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
    """Its own package, installed in a chroot, as that takes minutes under emulation."""
    clone = folder / "clone"
    run("git", "clone", "--quiet", "--no-checkout", ROOT, clone)
    run("git", "checkout", "--quiet", RELEASE, cwd=clone)
    # The builder takes the version and the manual page from the gpumond that it imports.
    builder = sys.executable, clone / "deploy/package/build.py", "--arch", "x86_64"
    run(*builder, "--out", tree / "srv", cwd=clone, env=os.environ | {"PYTHONPATH": str(clone)})
    chroot(tree, "dpkg --install /srv/gpumond_0.2.0-1_amd64.deb; rm /srv/gpumond*")

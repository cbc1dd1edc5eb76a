"""Builds the node's disk, with gpumond installed by the commands of docs/install.md."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from tests.support import standin
from tests.support.prometheus import ROOT

HERE = Path(__file__).parent
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
IDLE = dict.fromkeys(("utilization", "memory_activity", "sm_activity", "encoder", "decoder"), 0)
IDLE |= {"power_mw": 70_000, "memory_mib": 0}


def run(*command, **options):
    subprocess.run(command, check=True, timeout=900, **options)


def manual():
    """The manual's commands: to pack, to install the files, and to start the service."""
    pack, install = _commands("## The service")[:2]
    files, word, start = install.partition("systemctl ")
    return pack, files, word + start


def enable_stacks():
    """The manual's command."""
    return _commands("## Stacks of unattended hangs")[0]


def _commands(heading):
    section = (ROOT / "docs/install.md").read_text().split(heading)[1]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


def build(folder):
    tree = folder / "tree"
    run(HERE / "bootstrap", tree)
    run("cp", "--recursive", "--remove-destination", "--no-target-directory", HERE / "root", tree)
    run("systemctl", f"--root={tree}", "enable", "hardware", "agent", "slurmctld", "slurmd")
    add_driver(tree)
    add_gpumond(tree, folder)
    run("mkfs.ext4", "-q", "-d", tree, folder / "disk.img", "3G")


def add_driver(tree):
    home = tree / "opt/standin"
    home.mkdir()
    nvml = standin.StandIn(home, gpus=4, **IDLE)
    nvml.set(standin.DRIVER, opens_nodes=1)
    shutil.copy(standin.__file__, home)
    shutil.copy(Path(nvml.variables["LD_LIBRARY_PATH"], "libnvidia-ml.so.1"), tree / "usr/lib")
    run("chroot", tree, "ldconfig")


def add_gpumond(tree, folder):
    """Under emulation pip takes minutes, so all that needs no running systemd runs in a chroot."""
    pack, files, _ = manual()
    clone, python = folder / "clone", folder / "python"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "dist"), symlinks=True)
    run("/usr/bin/python3", "-m", "venv", python)  # the node's version, as the manual asks
    run("bash", "-ec", pack, cwd=clone, env=os.environ | {"PATH": f"{python}/bin:{SYSTEM_PATH}"})
    shutil.copy(clone / "gpumond.tar", tree / "root")
    script = f"cd /root\n{files}\ninstall deploy/slurm/* /etc/slurm"
    run("unshare", "--net", "chroot", tree, "bash", "-ec", script, env={"PATH": SYSTEM_PATH})

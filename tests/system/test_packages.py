"""The packages' contents, and a first install in a chroot. test_vm.py has them under systemd."""

import re
import shutil
import subprocess

import pytest

from gpumond import __version__
from gpumond.cli.main import COMMANDS
from tests.support.prometheus import ROOT
from tests.support.vm.disk import chroot, run

pytestmark = [pytest.mark.system, pytest.mark.alone]


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def unpack(packages, arch, tree):
    run("dpkg-deb", "--extract", next(packages.glob(f"*_{arch}.deb")), tree)


@pytest.mark.parametrize(
    ("arch", "rpm_arch", "machine"),
    [("amd64", "x86_64", "X86-64"), ("arm64", "aarch64", "AArch64")],
)
def test_both_hold_the_same_files_and_their_binaries_suit_rhel_8(
    packages, tmp_path, arch, rpm_arch, machine
):
    unpack(packages, arch, tmp_path)
    rpm = packages / f"gpumond-{__version__}-1.{rpm_arch}.rpm"
    listed = output("rpm", "-qp", "--queryformat", "[%{FILEMODES:perms} %{FILENAMES}\n]", rpm)
    unpacked = output("find", tmp_path, "!", "-type", "d", "-printf", "%M /%P\n")
    assert set(re.findall("^[^d].*", listed, re.MULTILINE)) == set(unpacked.splitlines())

    home = tmp_path / "opt/gpumond"
    binaries = [home / "bin/py-spy", *(home / "lib/site-packages").rglob("*.so")]
    for python in home.glob("lib/python3.*"):
        tag = python.name.removeprefix("python").replace(".", "")
        assert any(f"msgspec/_core.cpython-{tag}-" in str(path) for path in binaries), tag
    headers = output("readelf", "--file-header", "--version-info", *binaries)
    assert len(re.findall(f"Machine:.*{machine}", headers)) == len(binaries)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= 28


def test_the_manual_page_and_the_completion_know_the_commands(packages, tmp_path):
    unpack(packages, "amd64", tmp_path)
    page = output("man", "--local-file", tmp_path / "usr/share/man/man1/gpumond.1.gz")
    assert all(f"gpumond {name}" in page for name in COMMANDS) and "--expect-gpus" in page
    typing = 'COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _shtab_gpumond; echo "${COMPREPLY[@]}"'
    script = f". {tmp_path}/usr/share/bash-completion/completions/gpumond; {typing}"
    for typed, offered in ("wh", "why"), ("check --exp", "--expect-gpus"):
        assert output("bash", "-c", script, "bash", "gpumond", *typed.split()).split() == [offered]


@pytest.fixture
def tree(debian, packages, tmp_path):
    tree = tmp_path / "tree"
    run("cp", "--archive", debian, tree)
    shutil.copytree(packages, tree / "srv", dirs_exist_ok=True)
    shutil.copy(ROOT / "tests/data/release-0.1/recording-v1.jsonl.gz", tree / "srv")
    (tree / "srv").chmod(0o755)
    yield tree
    shutil.rmtree(tree)


@pytest.mark.parametrize(
    ("install", "remove"),
    [
        ("dpkg -i /srv/*_amd64.deb", "dpkg --purge gpumond"),
        ("rpm -U --force --nodeps /srv/*.x86_64.rpm", "rpm -e gpumond"),
    ],
    ids=["deb", "rpm"],
)
def test_install_upgrade_and_removal(tree, install, remove):
    as_alice = "cd ~alice; setpriv --reuid alice --regid alice --clear-groups"
    listing = "find /etc /opt /usr -path '*gpumond*'"
    chroot(tree, f"umask 077; {install}; id gpumond; id gpumond-stacks")
    assert chroot(tree, "systemctl is-enabled gpumond") == "enabled\n"
    assert chroot(tree, "systemctl is-enabled gpumond-reclaim.timer || true") == "disabled\n"
    assert chroot(tree, f"{listing} ! -perm -o=r") == ""
    chroot(tree, f"{as_alice} env PYTHONHOME=/x gpumond report /srv/*.gz --html run.html")
    assert 'id="plotly">H4sI' in (tree / "home/alice/run.html").read_text()

    # An upgrade leaves a service off that the site has turned off.
    chroot(tree, f"systemctl disable gpumond; {install}")
    assert chroot(tree, "systemctl is-enabled gpumond || true") == "disabled\n"
    assert chroot(tree, f"{as_alice} gpumond --version") == f"gpumond {__version__}\n"

    chroot(tree, f"systemctl enable gpumond gpumond-stacks.path; {remove}")
    assert chroot(tree, f"mkdir -p /opt; {listing}") == ""


def test_a_masked_service_and_an_edited_unit_stay(tree):
    unit = "/etc/systemd/system/gpumond.service"
    chroot(tree, "systemctl mask gpumond; dpkg -i /srv/*_amd64.deb; dpkg --purge gpumond")
    assert chroot(tree, f"readlink {unit}; rm {unit}") == "/dev/null\n"

    edited = (ROOT / "systemd/gpumond.service").read_text() + "# our site\n"
    (tree / unit[1:]).write_text(edited)
    chroot(tree, "dpkg -i /srv/*_amd64.deb")
    assert (tree / unit[1:]).read_text() == edited


def test_a_venv_made_by_hand_is_not_overwritten(tree):
    chroot(tree, "mkdir -p /opt/gpumond; touch /opt/gpumond/pyvenv.cfg")
    assert "installed by hand" in chroot(tree, "! dpkg -i /srv/*_amd64.deb 2>&1")
    assert chroot(tree, "ls /opt/gpumond") == "pyvenv.cfg\n"

"""Builds the .deb and the .rpm, which hold everything but the interpreter."""

import argparse
import gzip
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import shtab
from argparse_manpage.manpage import Manpage
from uv import find_uv_bin

import gpumond
from gpumond.cli.main import COMMANDS, build_parser

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
DEBIAN_ARCHES = {"x86_64": "amd64", "aarch64": "arm64"}
PYTHON_MINORS = range(10, 16)
PLATFORM = "manylinux_2_28"  # the glibc of RHEL 8
HOME = "opt/gpumond"
SUMMARY = gpumond.__doc__.rstrip(".")
DESCRIPTION = "It exports NVIDIA GPUs' readings to Prometheus, by Slurm job."
LAUNCHER = f"""#!/{HOME}/bin/python -I
import sys

from gpumond.cli.main import main

sys.exit(main())
"""
# Where each goes.
FILES = {
    "systemd/*.service": "usr/lib/systemd/system",
    "systemd/*.path": "usr/lib/systemd/system",
    "systemd/*.timer": "usr/lib/systemd/system",
    "systemd/*.toml": "usr/share/gpumond",
    "*.md": "usr/share/doc/gpumond",
    "docs/*.md": "usr/share/doc/gpumond/docs",
    "docs/*.png": "usr/share/doc/gpumond/docs",
}
# Each script's name for dpkg and for rpm.
SCRIPTS = {
    "before-install": ("preinst", "pre"),
    "after-install": ("postinst", "post"),
    "before-removal": ("prerm", "preun"),
    "after-removal": ("postrm", "postun"),
}


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def write(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)


def collect(scratch: Path) -> tuple[Path, Path]:
    """Our wheel, and one version of each dependency that suits every Python."""
    uv, pins = (find_uv_bin(), "--quiet"), scratch / "pins.txt"
    run(*uv, "build", "--wheel", "--python", sys.executable, "--out-dir", scratch, ROOT)
    run(
        *(*uv, "pip", "compile", ROOT / "pyproject.toml", "--output-file", pins),
        *("--universal", "--fork-strategy=fewest", f"--python-version=3.{PYTHON_MINORS[0]}"),
        *("--python", sys.executable, "--no-emit-package=narwhals", "--no-emit-package=packaging"),
    )
    return next(scratch.glob("*.whl")), pins


def add_venv(home: Path, arch: str, wheel: Path, pins: Path) -> None:
    """A venv for any of the Pythons. A compiled module's name has its version, so they share."""
    shared = home / "lib/site-packages"
    for minor in PYTHON_MINORS:
        with tempfile.TemporaryDirectory() as one:
            run(
                *(find_uv_bin(), "--quiet", "pip", "install", wheel, "--requirement", pins),
                *("--python", sys.executable, f"--python-version=3.{minor}"),
                *(f"--python-platform={arch}-{PLATFORM}", "--only-binary=:all:", "--no-deps"),
                *("--target", one),
            )
            # Of plotly, whose needs were left out above, reports use only the script.
            [script] = Path(one).glob("plotly/package_data/plotly.min.js")
            write(shared / script.relative_to(one), script.read_bytes())
            write(home / "bin/py-spy", Path(one, "bin/py-spy").read_bytes(), 0o755)
            for unused in "plotly", "_plotly_utils", "bin", "share":
                shutil.rmtree(Path(one, unused), ignore_errors=True)
            skip = shutil.ignore_patterns(".lock", "direct_url.json", "uv_cache.json")
            shutil.copytree(one, shared, ignore=skip, dirs_exist_ok=True)
        (home / f"lib/python3.{minor}").mkdir()
        (home / f"lib/python3.{minor}/site-packages").symlink_to("../site-packages")
    write(home / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")


def add_files(tree: Path) -> None:
    for pattern, folder in FILES.items():
        for path in ROOT.glob(pattern):
            write(tree / folder / path.name, path.read_bytes(), path.stat().st_mode)
    for name in "slurm", "prometheus", "alertmanager", "grafana":
        skip = shutil.ignore_patterns("tests", "*.py", "*.j2", "__pycache__")
        shutil.copytree(ROOT / "deploy" / name, tree / "usr/share/gpumond" / name, ignore=skip)
    users = (ROOT / "systemd/gpumond.sysusers").read_text()
    write(tree / "usr/lib/sysusers.d/gpumond.conf", users)
    for folder in HOME, "usr":
        write(tree / folder / "bin/gpumond", LAUNCHER, 0o755)


def add_help(share: Path) -> None:
    parser = build_parser(list(COMMANDS))
    write(share / "bash-completion/completions/gpumond", shtab.complete(parser, "bash"))
    parser.man_short_description = SUMMARY
    parser.epilog = "The manual is in /usr/share/doc/gpumond."
    manpage = Manpage(parser, format="single-commands-section")
    manpage.manual, manpage.source = "User Commands", f"gpumond {gpumond.__version__}"
    page = str(manpage)
    write(share / "man/man1/gpumond.1.gz", gzip.compress(page.encode(), mtime=0))


def build_rpm(tree: Path, arch: str, out: Path) -> Path:
    pythons = " or ".join(f"python3.{minor}" for minor in PYTHON_MINORS[1:])
    owned = HOME, "usr/share/gpumond", "usr/share/doc/gpumond"
    lone = (path.relative_to(tree) for path in sorted(tree.rglob("*")) if not path.is_dir())
    files = [*owned, *(path for path in lone if not str(path).startswith(owned))]
    name = f"gpumond-{gpumond.__version__}-1.{arch}.rpm"
    lines = [
        "%global __os_install_post %{nil}",  # it would strip and compile with this machine's tools
        "%global _build_id_links none",
        "%global _binary_payload w6.gzdio",
        f"Name: gpumond\nVersion: {gpumond.__version__}\nRelease: 1\nSummary: {SUMMARY}",
        "License: Unspecified\nAutoReqProv: no",
        f"Requires: ({pythons}), glibc >= 2.28, systemd, findutils, diffutils",
        f"%description\n{DESCRIPTION}",
        f"%install\ncp -a '{tree}/.' '%{{buildroot}}'",
        *(
            f"%{section}\n{(HERE / script).read_text().replace('%', '%%')}"
            for script, (_, section) in SCRIPTS.items()
        ),
        "%files\n%defattr(-,root,root,-)",
        *(f"/{path}" for path in files),
    ]
    spec = tree.with_suffix(".spec")
    write(spec, "\n".join(lines) + "\n")
    defines = f"_topdir {tree}.rpm", f"_rpmdir {out}", f"_rpmfilename {name}"
    run("rpmbuild", "--quiet", "-bb", "--target", arch, *(f"--define={d}" for d in defines), spec)
    return out / name


def build_deb(tree: Path, arch: str, out: Path) -> Path:
    pythons = f"python3 (>= 3.{PYTHON_MINORS[0]}), python3 (<< 3.{PYTHON_MINORS.stop})"
    fields = {
        "Package": "gpumond",
        "Version": f"{gpumond.__version__}-1",
        "Architecture": DEBIAN_ARCHES[arch],
        "Maintainer": "gpumond",
        "Section": "admin",
        "Priority": "optional",
        "Installed-Size": sum(path.lstat().st_size for path in tree.rglob("*")) // 1024,
        "Depends": f"{pythons}, libc6 (>= 2.28), systemd",
        "Description": f"{SUMMARY}\n {DESCRIPTION}",
    }
    write(tree / "DEBIAN/control", "".join(f"{key}: {value}\n" for key, value in fields.items()))
    for script, (name, _) in SCRIPTS.items():
        write(tree / "DEBIAN" / name, (HERE / script).read_text(), 0o755)
    path = out / f"gpumond_{fields['Version']}_{fields['Architecture']}.deb"
    run("dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", tree, path)
    return path


def build(arches: list[str], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        wheel, pins = collect(Path(folder))
        for arch in arches:
            tree = Path(folder, arch)
            add_venv(tree / HOME, arch, wheel, pins)
            add_files(tree)
            add_help(tree / "usr/share")
            run("chmod", "--recursive", "u=rwX,go=rX", tree)  # whatever the umask of the clone
            print(build_rpm(tree, arch, out))
            print(build_deb(tree, arch, out))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", choices=DEBIAN_ARCHES, default=list(DEBIAN_ARCHES))
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="default: dist")
    args = parser.parse_args()
    for program, package in ("dpkg-deb", "dpkg"), ("rpmbuild", "rpm, or rpm-build on RHEL"):
        if not shutil.which(program):
            sys.exit(f"{program} is missing: install {package}")
    os.umask(0o022)
    try:
        build(args.arch, args.out.resolve())
    except subprocess.CalledProcessError as error:
        sys.exit(f"{Path(error.cmd[0]).name} failed, so the packages are not all built")


if __name__ == "__main__":
    main()

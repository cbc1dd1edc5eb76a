"""Finds Slurm's configuration as its clients do, and this node in it, without the controller."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpumond.jobs.slurm.hostlist import expand

DEFAULT_SPOOL = "/var/spool/slurmd"
USUAL_CONFS = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",  # slurmd's copy, where the site is configless
    f"{DEFAULT_SPOOL}/conf-cache/slurm.conf",
)
USUAL_BINS = "/usr/bin:/usr/local/bin:/opt/slurm/bin:/cm/shared/apps/slurm/current/bin"
MAX_FILE_BYTES = 2**24
MAX_INCLUDE_DEPTH = 4

Line = dict[str, str]  # keys in lower case, in the order written

_COMMENT = re.compile(r"(?<!\\)#.*")
_INCLUDE = re.compile(r"\s*include\s+(\S+)", re.IGNORECASE)
_PAIR = re.compile(r'(?<!\S)(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')


class SlurmConfig(NamedTuple):
    conf: Path | None = None
    node: str = ""
    node_is_known: bool = False  # if not, `node` is just the host name
    spool: str = DEFAULT_SPOOL
    node_gres: str = ""  # Gres= of this node in slurm.conf
    gres: tuple[Line, ...] = ()  # the lines of gres.conf that apply here
    has_extern_step: bool = False  # PrologFlags=Contain: a job has a step on each of its nodes
    hides_jobs: bool = False  # PrivateData=jobs
    constrains_devices: bool = False
    cluster: str = ""


def find_program(name: str) -> str | None:
    """A service, and above all a HealthCheckProgram, has little or no PATH."""
    return shutil.which(name) or shutil.which(name, path=USUAL_BINS)


def find_config(node_name: str = "", hint: str = "") -> SlurmConfig:
    """`node_name` is Slurm's name for this node; `hint` counts only if slurm.conf has it."""
    node_name = node_name or os.environ.get("SLURMD_NODENAME", "")
    host = os.uname().nodename
    short = host.partition(".")[0]
    conf = next((path for path in _confs() if os.access(path, os.R_OK)), None)
    if not conf:
        return SlurmConfig(None, node_name or short, bool(node_name))

    lines = list(_read_conf(conf))
    options = {key: value for line in lines for key, value in line.items()}
    names = [node_name] if node_name else [hint, short, host, "localhost"]
    listed, node_gres = _find_node(lines, names, by_host=not node_name)
    node = node_name or listed or short
    spool = options.get("slurmdspooldir", DEFAULT_SPOOL).replace("%h", short).replace("%n", node)
    cgroup = {k: v for line in _read_conf(conf.parent / "cgroup.conf") for k, v in line.items()}
    cluster = options.get("clustername", "").lower()
    gres = _read_conf(conf.parent / "gres.conf", cluster)
    flags = options.get("prologflags", "").lower()
    return SlurmConfig(
        conf,
        node,
        bool(node_name or listed),
        spool,
        node_gres,
        tuple(line for line in gres if "nodename" not in line or node in expand(line["nodename"])),
        has_extern_step=any(flag in flags for flag in ("contain", "x11", "runinjob")),
        hides_jobs=any(word in options.get("privatedata", "").lower() for word in ("job", "all")),
        constrains_devices="cgroup" in options.get("taskplugin", "").lower()
        and cgroup.get("constraindevices", "").lower() in ("yes", "true", "1"),
        cluster=cluster,
    )


def _confs() -> Iterator[Path]:
    if given := os.environ.get("SLURM_CONF"):
        yield Path(given)
        return
    yield from map(Path, USUAL_CONFS)
    if scontrol := find_program("scontrol"):  # a build under a prefix of its own
        yield Path(scontrol).resolve().parent.parent / "etc/slurm.conf"


def _find_node(lines: Sequence[Line], names: Sequence[str], by_host: bool) -> tuple[str, str]:
    """The name and the Gres= of the node that the earliest of `names` stands for."""
    by_name: dict[str, tuple[str, str]] = {}
    by_hostname: dict[str, tuple[str, str]] = {}
    default = ""
    for line in lines:
        if line.get("nodename", "").upper() == "DEFAULT":
            default = line.get("gres", default)
            continue
        hosts = expand(line.get("nodehostname", "") if by_host else "")
        for node in expand(line.get("nodename", "")):
            if node in names:
                by_name[node] = node, line.get("gres", default)
            if (host := next(hosts, None)) and host in names:
                by_hostname.setdefault(host, (node, line.get("gres", default)))
    found = by_hostname | by_name
    return next((found[name] for name in names if name in found), ("", ""))


def decode(data: bytes) -> str:
    import webencodings  # a node without Slurm never needs it

    text, _ = webencodings.decode(data, webencodings.UTF8)
    return re.sub(r"\r\n?", "\n", text)


def _read_conf(path: Path, cluster: str = "", depth: int = 0) -> Iterator[Line]:
    """The lines of slurm.conf, gres.conf or cgroup.conf, with includes, as far as readable."""
    try:
        with path.open("rb") as file:
            text = decode(file.read(MAX_FILE_BYTES))
    except (OSError, ValueError):
        return
    for line in re.sub(r"\\[ \t]*\n", "", _COMMENT.sub("", text)).split("\n"):
        if include := _INCLUDE.match(line):
            if depth < MAX_INCLUDE_DEPTH:
                name = include[1].replace("%c", cluster)
                yield from _read_conf(path.parent / name, cluster, depth + 1)
        elif pairs := {key.lower(): quoted or bare for key, quoted, bare in _PAIR.findall(line)}:
            cluster = pairs.get("clustername", cluster).lower()
            yield pairs

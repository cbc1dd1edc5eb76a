"""A throw-away cluster of Debian's munge, slurmctld and slurmd, with pretend GPUs. Needs root.

It has its own PIDs, mounts and loopback, so that nothing listens on the host and nothing outlives
it. Whatever must see its jobs is started through `Cluster.start` or `Cluster.run`. It uses no
cgroups: tests/support/slurm_node.py makes those up.
"""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.daemon import wait_for

NOBODY = 65534
ROOT = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"

CONF = """\
ClusterName=sandbox
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={dir}/munge.sock
StateSaveLocation={dir}/state
SlurmdSpoolDir={dir}/spool-%n
SlurmctldPidFile={dir}/slurmctld.pid
SlurmdPidFile={dir}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
KillWait=2
GresTypes=gpu,shard
{nodes}
PartitionName=gpu Nodes=ALL Default=YES
{extra}
"""
NODE = (
    "NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} "
    "Sockets=1 CoresPerSocket=64 RealMemory=65536 Gres={gres}"
)


class Cluster:
    def __init__(self, extra="", nodes=("gpu001",), minors=range(4), shards=0, types=None):
        """`extra` holds lines for slurm.conf, and `minors` gives the order of gres.conf.

        `types` maps each type to its minors, in the order of Gres=.
        """
        self.nodes = nodes
        self.dir = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # socket paths are limited
        self.dir.chmod(0o755)
        self.home = self.dir / "home"
        self.env = {"PATH": PATH, "SLURM_CONF": str(self.dir / "slurm.conf")}
        self._children = []
        self._configure(extra, minors, shards, types or {})
        # The shell is PID 1: it reaps orphans, and when it goes the kernel ends the rest.
        private = ["--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._init = subprocess.Popen(
            ["unshare", *private, "bash", "-c", "echo; cat; exit"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._init.stdout.readline(), "the Slurm tests need root, for namespaces"
        self.run("ip", "link", "set", "lo", "up")
        self.run("ip", "addr", "add", "127.0.0.2/8", "dev", "lo")  # or name look-ups fail
        self._open_python_to_all()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for child in self._children:
            child.send_signal(signal.SIGCONT)  # nsenter stops when its child does, and must reap it
        self._init.communicate()
        for child in self._children:
            child.wait()
        for log in sorted(self.dir.glob("*.log")) if failure else ():
            print(f"--- {log.name}\n{log.read_text(errors='replace')[-3000:]}")
        shutil.rmtree(self.dir)

    def boot(self):
        munge = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{flag}={self.dir}/munge.{suffix}" for flag, suffix in munge.items()]
        self.start("munged", "munged", "--foreground", "--origin=127.0.0.1", *options)
        wait_for((self.dir / "munge.sock").exists)
        self.start("slurmctld", "slurmctld", "-D")
        wait_for(lambda: self.run("ss", "-Hltn", "sport = 6817"))
        for node in self.nodes:
            self.start(node, "slurmd", "-D", "-N", node)
        wait_for(lambda: self.run("sinfo", "-h", "-o", "%t").split() == ["idle"])
        return self

    def start(self, name, *command, uid=0, env=None):
        with (self.dir / f"{name}.log").open("ab") as log:
            child = subprocess.Popen(
                self.inside(command, uid), env=self.env | (env or {}), stdout=log, stderr=log
            )
        self._children.append(child)
        return child

    def attempt(self, *command, uid=0, env=None):
        return subprocess.run(
            self.inside(command, uid),
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def run(self, *command, **options):
        done = self.attempt(*command, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def submit(self, *options, script="exec sleep 600", uid=NOBODY, env=None):
        """Returns the job's id once its script has been launched."""
        arguments = "--parsable", f"--wrap={script}", *options
        job = self.run("sbatch", *arguments, uid=uid, env=env).strip()
        wait_for(lambda: self.run("squeue", "-h", "-t", "R,CG,CD,F", "-j", job))
        return job

    def calls_by(self, uid):
        """How many RPCs the controller has served to a user."""
        found = re.search(rf"\( *{uid}\) count:(\d+)", self.run("sdiag").partition("by user")[2])
        return int(found[1]) if found else 0

    def signal(self, name, pid_file):
        self.run("bash", "-c", f"kill -{name} {int((self.dir / pid_file).read_text())}")

    @contextlib.contextmanager
    def network(self):
        """This thread, and the threads and programs that it starts, use the cluster's loopback."""

        def enter(file):
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0

        theirs = Path(f"/proc/{self._init.pid}/ns/net")
        with Path("/proc/thread-self/ns/net").open() as ours, theirs.open() as inside:
            enter(inside)
            try:
                yield
            finally:
                enter(ours)

    def inside(self, command, uid):
        """The words that run a command in the cluster."""
        spaces = f"/proc/{self._init.pid}/ns"
        enter = [f"--mount={spaces}/mnt", f"--net={spaces}/net", f"--pid={spaces}/pid_for_children"]
        user = [f"--setuid={uid}", f"--setgid={uid}"] if uid else []
        return ["nsenter", *enter, *user, "env", f"--chdir={self.home}", *map(str, command)]

    def _configure(self, extra, minors, shards, types):
        for name in "dev", "state", "home":
            (self.dir / name).mkdir()
        self.home.chmod(0o1777)
        for minor in minors:
            (self.dir / f"dev/nvidia{minor}").symlink_to("/dev/null")
        typed = {minor: f" Type={kind}" for kind, its in types.items() for minor in its}
        lines = [f"Name=gpu{typed.get(m, '')} File={self.dir}/dev/nvidia{m}" for m in minors]
        gres = ",".join(f"gpu:{kind}:{len(its)}" for kind, its in types.items())
        gres = gres or f"gpu:{len(lines)}"
        if shards:
            lines, gres = [*lines, f"Name=shard Count={shards}"], f"{gres},shard:{shards}"
        (self.dir / "gres.conf").write_text("\n".join(lines) + "\n")
        # slurmd 22.05 insists on a cgroup plugin; the v1 one does nothing until it is used.
        cgroup = f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={self.dir}/no-cgroup\n"
        (self.dir / "cgroup.conf").write_text(cgroup)
        host = os.uname().nodename.partition(".")[0]
        nodes = "\n".join(
            NODE.format(name=name, host=host, port=6900 + number, gres=gres)
            for number, name in enumerate(self.nodes)
        )
        extra = extra.format(dir=self.dir)
        conf = CONF.format(dir=self.dir, host=host, nodes=nodes, extra=extra)
        (self.dir / "slurm.conf").write_text(conf)
        (self.dir / "munge.key").touch(0o600)
        (self.dir / "munge.key").write_bytes(os.urandom(128))

    def _open_python_to_all(self):
        """Python may lie in root's home. In our own mounts, let other users reach it."""
        needed = {Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), ROOT}
        shut = [up for path in needed for up in path.parents if not up.stat().st_mode & 0o001]
        if shut:
            folder, aside = min(shut), self.dir / "aside"
            aside.mkdir()
            self.run("mount", "--bind", folder, aside)
            self.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
            for path in sorted(path for path in needed if folder in path.parents):
                self.run("mkdir", "-p", path)
                self.run("mount", "--bind", aside / path.relative_to(folder), path)
            self.run("umount", aside)

"""A made-up Slurm node: its /proc, cgroups, spool directory, slurm.conf and scontrol."""

import os
import shutil
import time
from pathlib import Path

from gpumond.jobs.scheduler import AutoTracker
from gpumond.jobs.settings import JobSettings, SlurmSettings
from gpumond.model.gpu import Card, Gpu, MigInstance, Process

NODE = "gpu001"
ALICE, BOB = 61001, 61002
BATCH, EXTERN = 4294967291, 4294967292
# Where a job's cgroup lies, and its line in /proc/PID/cgroup.
LAYOUTS = {
    "v1": ("freezer/slurm/uid_{uid}/job_{job}", "7:freezer:"),
    "v1-by-node": ("devices/slurm_gpu001/uid_{uid}/job_{job}", "5:devices:"),
    "v2": ("system.slice/slurmstepd.scope/job_{job}", "0::"),
    "v2-by-node": ("hpc.slice/gpu001_slurmstepd.scope/job_{job}", "0::"),
    "sluid": ("system.slice/slurmstepd.scope/s5K1KKYAYG{job:04}", "0::"),
    "none": None,
}
SCONTROL = """#!/bin/sh
echo "${0##*/} $*" >>"%(dir)s/calls"
[ "$1" = --version ] && exec cat "%(dir)s/version"
[ -e "%(dir)s/down" ] && { echo "Unable to contact slurm controller"; exit 1; }
[ -e "%(dir)s/slow" ] && exec sleep 30
[ "$1" = update ] && exit
[ "${0##*/}" = squeue ] && answer=squeue || eval answer=\\${$#}
[ -e "%(dir)s/$answer" ] || { echo "slurm_load_jobs error: Invalid job id specified"; exit 1; }
sed "s/@TIME@/${SLURM_TIME_FORMAT%%??}/g" "%(dir)s/$answer"
"""


def record(job, gres, name="train", uid=ALICE, nodes=NODE, comment="", state="RUNNING"):
    """What scontrol prints, with @TIME@ where its caller's time format goes."""
    return (
        f"JobId={job} JobName={name}\n"
        f"   UserId=user{uid}({uid}) GroupId=users(100) MCS_label=N/A\n"
        "   Priority=1 Nice=0 Account=physics QOS=normal\n"
        f"   JobState={state} Reason=None Dependency=(null)\n"
        "   SubmitTime=@TIME@1 EligibleTime=1\n"
        "   SuspendTime=None SecsPreSuspend=0 LastSchedEval=@TIME@1 Scheduler=Main\n"
        "   Partition=gpu AllocNode:Sid=login:1\n"
        f"   JOB_GRES={gres.partition('(')[0] or '(null)'}\n"
        f"     Nodes={nodes} CPU_IDs=0 Mem=0 GRES={gres}\n"
        "   MinCPUsNode=1 MinMemoryNode=0 MinTmpDiskNode=0\n"
        f"   Comment={comment}\n\n"
    )


def gpu(index, minor=None, instances=()):
    migs = tuple(MigInstance(i, f"MIG-{index}-{i}", "3g.20gb") for i in instances)
    card = Card(index, f"GPU-{index}", "NVIDIA A100-SXM4", index if minor is None else minor)
    return Gpu(card, read_at=0, processes=(), instances=migs)


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


class Node:
    def __init__(self, root, monkeypatch):
        self.root, self.layout, self.now = root, "v2", 1000.0
        self.proc, self.cgroups, self.spool = root / "proc", root / "cgroup", root / "spool"
        self.answers = root / "answers"
        self.gpus = [gpu(index) for index in range(4)]
        self.scheduler = None
        self._pids, self._made = iter(range(5_000_000, 6_000_000)), {}
        for name in "scontrol", "squeue":
            write(root / "bin" / name, SCONTROL % {"dir": self.answers}).chmod(0o755)
        write(self.answers / "calls")
        for name in list(os.environ):
            if name.startswith(("SLURM", "CUDA_")):
                monkeypatch.delenv(name)
        monkeypatch.setenv("PATH", f"{root / 'bin'}:{os.environ['PATH']}")
        monkeypatch.setenv("SLURM_CONF", str(root / "slurm.conf"))
        self.process("systemd", uid=0, parent=0, pid=1)

    def install_slurm(self, extra="", gres="AutoDetect=nvml"):
        host = os.uname().nodename.partition(".")[0]
        node = f"NodeName={NODE} NodeHostname={host}"
        write(self.root / "slurm.conf", f"SlurmdSpoolDir={self.spool}\n{node}\n{extra}\n")
        write(self.root / "gres.conf", gres)
        self.spool.mkdir(exist_ok=True)
        self.process("slurmd", uid=0)
        return self

    def settings(self, **settings):
        paths = {"procfs": str(self.proc), "cgroupfs": str(self.cgroups)}
        return SlurmSettings(**{"jitter": 0, **paths, **settings})

    def watch(self, **settings):
        self.config = self.settings(**settings)
        self.scheduler = AutoTracker(lambda: JobSettings(slurm=self.config))

    def tick(self, seconds=2):
        if not self.scheduler:
            self.watch()
        self.now += seconds
        return self.scheduler.update(self.gpus, self.now)

    def settle(self, seconds=2):
        """The allocation once the look-ups have been answered."""
        allocation, deadline = self.tick(seconds), time.monotonic() + 30
        while self.scheduler.settling:
            assert time.monotonic() < deadline
            time.sleep(0.003)
            allocation = self.tick(0)
        return allocation

    def held(self, seconds=2):
        jobs = self.settle(seconds).jobs
        return {job.id: [hold.mig_uuid or hold.gpu for hold in job.holds] for job in jobs}

    def calls(self):
        return (self.answers / "calls").read_text().splitlines()

    def process(self, name, uid=ALICE, parent=1, title="", cgroup="0::/", pid=None, leads=False):
        pid = pid or next(self._pids)
        session = pid if leads else 1
        status = f"Name:\t{name}\nState:\tS\nPPid:\t{parent}\nUid:\t{uid}\t0\nNSsid:\t{session}\n"
        files = {"status": status, "comm": f"{name}\n", "cmdline": title, "cgroup": cgroup}
        for file, text in files.items():
            write(self.proc / str(pid) / file, text)
        write(self.proc / f"{parent}/task/{parent}/children", str(pid))
        return pid

    def use(self, index, pid, **details):
        processes = *self.gpus[index].processes, Process(pid, **details)
        self.gpus[index] = self.gpus[index]._replace(processes=processes)
        return pid

    def start(self, job, gres=None, step=BATCH, uid=ALICE, pid=None, **details):
        """Starts a step, and returns the pid of its task."""
        if gres is not None:
            write(self.answers / str(job), record(job, gres, uid=uid, **details))
        name = {BATCH: "batch", EXTERN: "extern"}.get(step, step)
        stepd = self.process("slurmstepd", uid=0, title=f"slurmstepd: [{job}.{name}]\0\0")
        made = self._made.setdefault(job, [])
        line = "0::/"
        if layout := LAYOUTS[self.layout]:
            path = layout[0].format(job=job, uid=uid)
            inner = path.partition("/")[2] if self.layout.startswith("v1") else path
            line = f"1:name=systemd:/\n{layout[1]}/{inner}/step_{name}/user/task_0\n"
        # With cgroups, the task is an orphan, so that nothing else gives its job away.
        pid = self.process("python", uid, 1 if layout else stepd, cgroup=line, pid=pid)
        if layout:
            write(self.cgroups / path / f"step_{name}/slurm/cgroup.procs", f"{stepd}\n")
            write(self.cgroups / path / f"step_{name}/user/task_0/cgroup.procs", f"{pid}\n")
            made.append(self.cgroups / path)
        made += [self.proc / str(stepd), self.proc / str(pid)]
        if self.spool.exists():
            made.append(write(self.spool / f"{NODE}_{job}.{step}"))
        return pid

    def end(self, job, leave=None):
        """`leave` is a folder in which Slurm fails to clean up."""
        for path in self._made.pop(job):
            if leave not in path.parents:  # moved aside, so that no new file gets its inode
                if path.exists():
                    path.rename(self.root / f"gone-{next(self._pids)}")
            elif path.is_dir():
                for group, _, _ in os.walk(path):
                    write(Path(group, "cgroup.procs"))

    def hide_spool(self):
        shutil.rmtree(self.spool)

    def close(self):
        if self.scheduler:
            self.scheduler.close()

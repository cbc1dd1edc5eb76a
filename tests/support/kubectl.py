"""A stand-in for kubectl. A pod is a file of JSON and, if it runs, a namespace of processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

# Rank 1 is late, and the others wait for it.
TRAIN = """\
import os, time
def all_reduce():
    time.sleep(600)
def read_sample():
    while True: time.sleep(0.01)
print(flush=True)
if os.environ["JOB_COMPLETION_INDEX"] == "1":
    read_sample()
all_reduce()
"""
_KUBECTL = """\
#!/bin/bash
cd "${0%/*}"; printf '%s\\0' "$@" >"calls/$$"
[[ $1 == get ]] && { [[ ! -e get ]] || source get; exec cat pods.json; }
pod=${5#pod/}; shift 6
source "exec-$pod"
"""


def pod(name, job="train", index=None, phase="Running", containers=("main",), **spec):
    """Only containers whose names start with `main` have a GPU."""
    labels, owners = {}, []
    if job:
        labels = {"batch.kubernetes.io/job-name": job, "job-name": job}
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": f"uid-{job}"}
        owners = [owner | {"controller": True}]
    if index is not None:
        labels["batch.kubernetes.io/job-completion-index"] = str(index)
    gpu = {"limits": {"nvidia.com/gpu": "1"}}
    listed = [{"name": c, "resources": gpu if c.startswith("main") else {}} for c in containers]
    status = {"phase": phase}
    if phase == "Running":
        status["containerStatuses"] = [{"name": c, "state": {"running": {}}} for c in containers]
    elif phase == "Pending":
        status["conditions"] = [{"type": "PodScheduled", "reason": "Unschedulable"}]
    about = {"name": name, "namespace": "lab", "uid": f"uid-{name}", "labels": labels}
    about["ownerReferences"] = owners
    return {"metadata": about, "spec": {"containers": listed, **spec}, "status": status}


class Kubectl:
    def __init__(self, folder: Path):
        self.folder, self._started = folder, []
        (folder / "calls").mkdir()
        (folder / "kubectl").write_text(_KUBECTL)
        (folder / "kubectl").chmod(0o755)

    def lists(self, *pods):
        (self.folder / "pods.json").write_text(json.dumps({"items": pods}))

    def on_exec(self, name, script):
        """The script has the command in "$@"."""
        (self.folder / f"exec-{name}").write_text(script)

    def start(self, name, index, path=None):
        """The training program is the pod's first process. Returns its pid on this machine."""
        (script := self.folder / "train.py").write_text(TRAIN)
        python = os.path.realpath(sys.executable)
        child = subprocess.Popen(
            ["unshare", "--pid", "--kill-child", "--mount-proc", python, "-S", script],
            stdout=subprocess.PIPE,
            env=os.environ | {"JOB_COMPLETION_INDEX": str(index)},
        )
        self._started.append(child)
        child.stdout.readline()
        pid = int(Path(f"/proc/{child.pid}/task/{child.pid}/children").read_text())
        path = path or f"{Path(python).parent}:/usr/bin:/bin"
        self.on_exec(name, f'exec nsenter -t {pid} -p -m env -u GPUMOND_PY_SPY PATH={path} "$@"')
        return pid

    def calls(self):
        return [one.read_text().split("\0")[:-1] for one in (self.folder / "calls").iterdir()]

    def close(self):
        for child in self._started:
            child.kill()
            child.communicate()

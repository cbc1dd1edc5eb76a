"""`gpumond top` in tmux: on the demo, on a stand-in's GPUs, and on two real Slurm nodes."""

import re
import subprocess
import sys

import pytest

from tests.support.daemon import GPUMOND, Daemon, gpumond, wait_for
from tests.support.slurm import NOBODY, Cluster
from tests.support.standin import StandIn
from tests.support.tmux import Tmux
from tests.system.test_why import PROGRAM

pytestmark = pytest.mark.system

NODES = "gpu001", "gpu002"
COLOUR = re.compile(r"\x1b\[(\d+;)*3[1-7]m")


def test_the_demo_takes_keys_and_follows_the_window():
    with Tmux(*GPUMOND, "top", "--demo") as tmux:
        screen = tmux.shows("SIMULATED", "suspect GPU 2", "▄▄")
        assert re.search(r"^>!  2 █+·+ .* late 2 ", screen, re.M) and "Temp" not in screen
        assert COLOUR.search(tmux.text("-e"))
        tmux.press("Enter")
        tmux.shows("Rank 2 (GPU 2, pid 424202)", "> train, simulated/train.py:38")
        tmux.press("Escape")
        tmux.shows("History")
        tmux.press("Down", "Enter")
        tmux.shows("Rank 3 (GPU 3, pid 424203)", "> train, simulated/train.py:44")
        tmux.press("f")
        tmux.shows("Could not judge:", "Next: Check the file system")
        tmux.press("f")
        for width, height, text in (5, 2, "SIMUL"), (40, 10, "GPU"), (170, 50, "Process"):
            tmux.run("resize-window", "-x", width, "-y", height)
            tmux.shows(text)
        tmux.press("q")
        assert " -echo " not in tmux.shows("exit code 0", "icanon")


def test_it_needs_neither_colour_nor_unicode():
    with Tmux(*GPUMOND, "top", "--demo", "hang", env={"NO_COLOR": 1, "LC_ALL": "C"}) as tmux:
        assert tmux.shows("CRITICAL hang", "~~~~~~~~ ~", "late 5").isascii()
        assert not COLOUR.search(tmux.text("-e"))
        tmux.press("C-c")
        tmux.shows("exit code 130")


def test_it_asks_the_daemon_and_leaves_the_driver_alone_in_a_pause(tmp_path):
    nvml = StandIn(tmp_path, gpus=2, links=0)
    with Daemon(tmp_path, env=nvml.env) as daemon:
        nvml.set(1, xid=79, xids=1)
        wait_for(lambda: daemon.status()["findings"])
        starts = nvml.get(-1, "starts")
        with Tmux(*GPUMOND, "top", "--state-dir", daemon.state_dir, env=nvml.variables) as tmux:
            tmux.shows("XID 79", "572W")
            daemon.command("pause")
            assert "572W" not in tmux.shows("gpumond is paused")
        assert nvml.get(-1, "starts") == starts


def test_without_a_daemon_or_a_terminal_it_prints_one_screen(tmp_path):
    nvml = StandIn(tmp_path, gpus=2, links=0)
    code = "import time; open('/proc/self/comm', 'w').write('\\x1b[2Jevil'); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", code], env={"RANK": "7"}) as rank:
        nvml.set(1, pids=[rank.pid])
        done = gpumond("top", "--state-dir", tmp_path, env=nvml.env | {"COLUMNS": "160"})
        rank.kill()
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(rf"^ +1 .* 572W .* 7 +\d+% +0\.0G +{rank.pid} +\S+evil$", done.stdout, re.M)
    assert "\x1b" not in done.stdout and "No findings" not in done.stdout


class Job:
    """Four ranks on two nodes, each of which has a stand-in of its own."""

    def __init__(self, cluster):
        self.cluster, self.nvml = cluster, {}
        for node in NODES:
            (cluster.dir / node).mkdir()
            self.nvml[node] = StandIn(cluster.dir / node, gpus=2, links=0)
        prolog = cluster.dir / "prolog"
        library = self.nvml[NODES[0]].variables["LD_LIBRARY_PATH"]
        prolog.write_text(
            f"#!/bin/sh\necho export LD_LIBRARY_PATH={library}\n"
            f"echo export STANDIN_STATE={cluster.dir}/$SLURMD_NODENAME/standin.state\n"
        )
        prolog.chmod(0o755)
        (cluster.home / "train.py").write_text(PROGRAM)
        whole = "--nodes=2", "--ntasks-per-node=2", "--gres=gpu:2", "--mem=1G"
        self.id = cluster.boot().submit(*whole, script=f"srun {sys.executable} train.py")
        files = [cluster.home / f"pid{rank}" for rank in range(4)]
        wait_for(lambda: all(file.exists() and file.read_text() for file in files))
        self.pids = [int(file.read_text()) for file in files]
        for rank, pid in enumerate(self.pids):
            self.nvml[NODES[rank // 2]].set(rank % 2, pids=[pid], power_mw=(501 + rank) * 1000)
        self._alone = self.processes()

    def top(self, *before, env=None):
        command = self.cluster.inside((*before, *GPUMOND, "top", self.id), NOBODY)
        return Tmux(*command, env=self.cluster.env | (env or {}))

    def processes(self, having=""):
        lines = self.cluster.run("ps", "-ww", "-u", "nobody", "-o", "pid=,args=").splitlines()
        return {line.split()[0] for line in lines if re.search(having, line)}

    def is_left_alone(self):
        """Its own processes and steps are all there, and no others."""
        steps = self.cluster.run("squeue", "-h", "-s", "-j", self.id, "-o", "%j").split()
        return len(steps) == 2 and self.processes() == self._alone


@pytest.fixture(scope="module")
def job():
    with Cluster("TaskProlog={dir}/prolog", nodes=NODES, minors=range(2)) as cluster:
        yield Job(cluster)


def test_a_job_on_two_nodes_from_outside(job):
    with job.top() as tmux:
        screen = tmux.shows(f"job {job.id}, 2 nodes, 4 GPUs", "501W", "504W", "0% 0.0G")
        print(screen)
        rows = re.findall(r"^.. +(\d) .* (50\d)W .* (\d) +\S+ +0\.0G$", screen, re.M)
        assert rows == [("0", "501", "0"), ("1", "502", "1"), ("0", "503", "2"), ("1", "504", "3")]
        tmux.press("Enter")
        odd = f"Rank 3 (GPU 1, pid {job.pids[3]}) on gpu002 is the odd one of 4."
        print(tmux.shows(odd, "> save, ", "train.py:5", "Ranks 0-2: <module>, train.py:8"))
        tmux.press("Escape")

        tasks = job.processes(r"^ *\d+ \S*python\S* -c .*top\.task")
        (frozen,) = (
            pid for pid in tasks if "NODENAME=gpu002" in job.cluster.run("ps", "eww", "-p", pid)
        )
        job.cluster.run("kill", "-STOP", frozen)
        screen = tmux.shows("1 without readings", "no answer for", "501W")
        print(screen)
        assert "504W" not in screen and screen.rindex("gpu002") < screen.rindex("gpu001")
        job.cluster.run("kill", "-CONT", frozen)
        tmux.shows("504W")
        tmux.press("q")
        tmux.shows("exit code 0")
    wait_for(job.is_left_alone, 20)


@pytest.mark.parametrize("end", ["HUP", "KILL", "closed pane", "closed pane, deaf to SIGHUP"])
def test_nothing_is_left_when_the_terminal_dies(job, end):
    with job.top(*["env", "--ignore-signal=HUP"] * ("deaf" in end)) as tmux:
        tmux.shows("501W", "504W")
        assert not job.is_left_alone()
        if end.isupper():
            job.cluster.run("kill", f"-{end}", *job.processes("-m gpumond top"))
        else:
            tmux.run("kill-pane")
        wait_for(job.is_left_alone, 20)


def test_a_login_node_is_pointed_to_top_and_others_jobs_are_refused(job):
    done = job.cluster.attempt(*GPUMOND, "status", uid=NOBODY)
    assert "`gpumond top JOB`" in done.stderr and "installed" not in done.stderr
    done = job.cluster.attempt(*GPUMOND, "top", job.id, uid=2)
    assert (done.returncode, done.stdout) == (2, "") and "belongs to nobody" in done.stderr


def test_it_ends_with_the_job(job):
    with job.top() as tmux:
        tmux.shows("501W", "504W")
        job.cluster.run("scancel", job.id)
        tmux.shows("no more readings: the job has ended", "exit code 1")

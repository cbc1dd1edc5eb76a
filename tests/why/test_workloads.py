"""`why` and `top` for a Kubernetes workload, through a stand-in for kubectl."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from gpumond.analysis.why import Answer
from gpumond.host.procfs import Procfs
from gpumond.jobs.kubernetes import guest, relay
from gpumond.jobs.scheduler import scheduler_for
from gpumond.model.errors import UserError
from gpumond.model.rank import NodeSamples, RankSample, Round, TaskSample
from gpumond.stacks import node, step, why
from gpumond.views.why.screen import screen
from tests.support.kubectl import Kubectl, pod

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="a pod is a namespace of processes")


@pytest.fixture
def kubectl(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    monkeypatch.setattr("gpumond.jobs.slurm.Slurm.is_here", lambda _: False)
    with closing(Kubectl(tmp_path)) as one:
        yield one


def find(typed):
    return scheduler_for(typed).find_job(typed, is_own=False)


def unanswered(typed="lab/train"):
    return why.answer_for_job(typed, False, time.monotonic(), 4, may_extend=True).unanswered


def gpumond(*words):
    command = sys.executable, "-c", "from gpumond.cli.main import main; exit(main())", *words
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def in_pod(first):
    """The pids of all processes in the namespace of this one, zombies too."""
    return [name for name in os.listdir(f"/proc/{first}/root/proc") if name.isdigit()]  # noqa: PTH208


@needs_root
@pytest.mark.slow
def test_why_names_the_late_pod_and_leaves_nothing_behind(kubectl):
    kubectl.lists(*(pod(f"train-{n}", index=n, containers=("log", "main")) for n in range(3)))
    firsts = [kubectl.start(f"train-{n}", n) for n in range(2)]
    # Its Python is not on PATH, as in a virtual environment that the entry point activates.
    (tools := kubectl.folder / "tools").mkdir()
    for name in "sh", "readlink":
        (tools / name).symlink_to(f"/bin/{name}")
    firsts.append(kubectl.start("train-2", 2, path=tools))
    done = gpumond("why", "lab/train", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout)["processes"]
    assert [(one["node"], one["rank"], one["suspect"]) for one in found] == [
        ("train-0", 0, False),
        ("train-1", 1, True),
        ("train-2", 2, False),
    ]
    assert found[1]["location"].endswith("train.py:5")
    assert {call[3] for call in kubectl.calls() if call[0] == "exec"} == {"--container=main"}
    deadline = time.monotonic() + 60
    while (left := list(map(in_pod, firsts))) != [["1"]] * 3:
        assert time.monotonic() < deadline, left
        time.sleep(0.1)


@needs_root
@pytest.mark.slow
def test_top_follows_a_workload(kubectl, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    kubectl.lists(pod("train-0", index=0), pod("train-1", index=1, phase="Pending"))
    kubectl.start("train-0", 0)
    shown = gpumond("top", "lab/train", "--once").stdout
    assert "train-1: No readings: it is pending (Unschedulable)" in shown
    assert "2 pods" in shown and "nodes" not in shown
    assert "train-0: No readings: " in shown and "NVIDIA" in shown, shown


@pytest.mark.parametrize("typed", ["lab/train", "train", "lab/train-1"])
def test_a_workload_is_its_live_pods_with_gpus(kubectl, typed):
    kubectl.lists(
        pod("train-1", containers=("main-a", "log", "main-b")),
        pod("train-0"),
        pod("train-old", phase="Failed"),
        pod("train-launcher", containers=("mpirun",)),
        pod("other-0", job="other"),
    )
    job = find(typed)
    assert (job.id, job.nodes) == ("lab/train", ["train-0", "train-1/main-a", "train-1/main-b"])
    assert ("--namespace=lab" in kubectl.calls()[0]) == ("/" in typed)


def test_a_lone_pod_is_found_by_the_id_that_the_daemon_gives_it(kubectl):
    kubectl.lists(pod("train-0"), pod("train", job=None))
    assert find("lab/train.pod").nodes == ["train"]


@pytest.mark.parametrize("typed", ["--all/x", "lab/-x", "lab/a b", "a/b/c", "lab/", "$(id)/x"])
def test_a_bad_name_never_reaches_kubectl(kubectl, typed):
    with pytest.raises(UserError, match="is no workload"):
        find(typed)
    assert kubectl.calls() == []


@pytest.mark.parametrize(
    ("pods", "said"),
    [
        ([pod("a", job="other")], "is named train; those with GPUs are lab/other"),
        ([pod("a", phase="Succeeded")], "the pods of lab/train have ended"),
        ([pod("a", phase="Pending")], r"no running pod; a: it is pending \(Unschedulable\)"),
    ],
)
def test_a_workload_that_does_not_run_is_explained(kubectl, pods, said):
    kubectl.lists(*pods)
    with pytest.raises(UserError, match=said):
        find("lab/train")


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo 'pods is forbidden' >&2; exit 1", "cannot list the pods: pods is forbidden"),
        ("echo nonsense; exit", "did not print a list of pods"),
    ],
)
def test_a_failing_kubectl_is_explained(kubectl, script, said):
    (kubectl.folder / "get").write_text(script)
    with pytest.raises(UserError, match=said):
        find("lab/train")


def test_a_missing_kubectl_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="needs kubectl on PATH"):
        find("lab/train")


@pytest.mark.slow
def test_with_no_name_it_takes_the_only_running_gpu_workload(kubectl, monkeypatch):
    monkeypatch.setattr(why, "own_jobs", lambda _: [])
    rest = pod("web", job=None, containers=("nginx",)), pod("b", job="next", phase="Pending")
    kubectl.lists(pod("a"), *rest)
    kubectl.on_exec("a", "exit 1")
    assert list(unanswered(None)) == ["a"]
    kubectl.lists(pod("a"), pod("c", job=None), *rest)
    with pytest.raises(UserError, match=r"2 jobs; name one: lab/train \(a\), lab/c"):
        unanswered(None)


def test_each_pod_that_does_not_answer_has_its_own_reason(kubectl):
    names = "denied", "old", "lost"
    kubectl.lists(*map(pod, names), pod("waits", phase="Pending"))
    refusal = 'Error from server (Forbidden): User "u" cannot create resource "pods/exec"'
    kubectl.on_exec("denied", f"echo '{refusal}' >&2; exit 1")
    kubectl.on_exec("old", f"exit {relay.NO_PYTHON}")
    kubectl.on_exec("lost", "echo 'no route' >&2; echo 'command terminated with 1' >&2; exit 1")
    reasons = unanswered()
    assert "`get` and `create` on pods/exec in namespace lab" in reasons["denied"]
    assert "no Python 3.10 or later" in reasons["old"]
    assert "kubectl debug -n lab old --target=main -c gpumond" in reasons["old"]
    assert (reasons["lost"], reasons["waits"]) == ("no route", "it is pending (Unschedulable)")


@pytest.mark.slow
def test_nothing_is_sent_to_a_pod_that_has_not_asked(kubectl):
    """The real kubectl would hang once such a task has ended."""
    kubectl.lists(pod("a"))
    kubectl.on_exec("a", "read -t 0.5 -N 1 && echo sent >&2 || echo nothing >&2; exit 1")
    assert unanswered() == {"a": "nothing"}


def test_a_silent_pod_is_given_up_at_the_timeout(kubectl, monkeypatch):
    monkeypatch.setattr(why, "LEAST_SECONDS", 0)
    kubectl.lists(pod("a"))
    kubectl.on_exec("a", "exec sleep 600")
    answer = why.answer_for_job("lab/train", False, time.monotonic(), 0.1, may_extend=False)
    assert "Nothing from pod a: no answer in time; give a longer --timeout." in screen(answer)


@pytest.mark.slow
def test_a_debug_container_that_was_added_for_us_is_used(kubectl):
    added = [{"name": name, "targetContainerName": "main"} for name in ("gpumond", "gpumond-2")]
    one = pod("a", ephemeralContainers=added, shareProcessNamespace=True)
    one["status"]["ephemeralContainerStatuses"] = [
        {"name": "gpumond", "state": {"running": {}}},
        {"name": "gpumond-2", "state": {"terminated": {}}},
    ]
    kubectl.lists(one)
    kubectl.on_exec("a", "exit 1")
    unanswered()
    [call] = (call for call in kubectl.calls() if call[0] == "exec")
    assert call[3] == "--container=gpumond" and "/uid-a/containers/main/" in call


@pytest.mark.slow
def test_many_pods_take_turns(kubectl):
    """The first ones stay until all places are taken, and each counts those that are there."""
    names = [f"p{number}" for number in range(2 * relay.AT_ONCE)]
    kubectl.lists(*map(pod, names))
    (kubectl.folder / "there").mkdir()
    for name in names:
        kubectl.on_exec(
            name,
            f"""touch there/$$
            until [[ -e full ]]; do
                set -- there/*; (($# >= {relay.AT_ONCE})) && touch full; sleep 1
            done
            set -- there/*; echo $# >&2; rm there/$$; exit 1""",
        )
    reasons = unanswered()
    assert len(reasons) == len(names) and max(map(int, reasons.values())) == relay.AT_ONCE
    assert "has 128 pods, and top follows 64 at most" in gpumond("top", "lab/train").stderr


def look(name, *ranks, refusal=None):
    tasks = (TaskSample(pid, "sleeping", refusal=refusal) for pid in range(1, len(ranks) + 1))
    samples = tuple(RankSample(task, rank=rank) for task, rank in zip(tasks, ranks, strict=True))
    return NodeSamples(name, (Round(0, samples), Round(1, samples)))


@pytest.mark.parametrize(
    ("indexes", "given", "wanted"),
    [
        ((1, 0), ([None], [None]), [1, 0]),
        ((1, 0), ([4], [5]), [4, 5]),
        ((0, 0), ([None], [None]), [None, None]),
        ((1, 0), ([None, None], [None]), [None, None, None]),
    ],
    ids=["by index", "the launcher wins", "indexes repeat", "two in a pod"],
)
def test_ranks_are_numbered_by_the_launcher_or_else_by_the_pod(kubectl, indexes, given, wanted):
    kubectl.lists(pod("a", index=indexes[0]), pod("b", index=indexes[1]))
    looks = step.numbered(find("lab/train"), [look("a", *given[0]), look("b", *given[1])])
    assert [one.rank for its in looks for one in its.rounds[0].samples] == wanted


@pytest.mark.parametrize(
    ("refusal", "way"),
    [("yama", "`gpumond profile`."), ("permission", "sleep 600`."), ("no_py_spy", "the image.")],
)
def test_a_refusal_in_a_pod_says_in_full_how_to_get_stacks(refusal, way):
    looks = [look(f"p{n}", n, refusal=refusal) for n in range(2)]
    assert screen(Answer("lab/train", looks, node_noun="pod")).endswith(way)


def test_a_slow_node_gets_longer_for_its_stacks(monkeypatch):
    limits = []

    def with_stacks(samples, seconds):
        limits.append(seconds)
        if len(limits) == 3:
            raise InterruptedError
        return tuple(one._replace(main=one.main.with_stack("failed")) for one in samples)

    monkeypatch.setattr(node, "with_stacks", with_stacks)
    with pytest.raises(InterruptedError):
        node._rounds(Procfs(), [os.getpid()], 4, 600)
    assert limits == [1.5, 6, 24]


def test_it_does_not_start_near_the_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(guest.cgroups, "ROOT", str(tmp_path))
    (tmp_path / "memory.max").write_text(f"{2**30}\n")
    (tmp_path / "memory.stat").write_text(f"anon {2**29}\nfile {2**29}\nshmem 0\n")
    assert guest.cgroups.memory_room(str(tmp_path)) == 2**29  # the kernel can drop cached files
    (tmp_path / "memory.stat").write_text(f"anon {2**29}\nshmem {2**29 - 2**20}\n")
    with pytest.raises(SystemExit, match="too near its memory limit"):
        guest.main()


def test_other_containers_processes_are_left_out(monkeypatch):
    own = Path("/proc/self/mountinfo").read_text().partition("\n")[0]
    for mount, is_found in (own, True), ("/uid/containers/main/", False):
        monkeypatch.setenv("GPUMOND_POD_MOUNT", mount)
        assert (os.getpid() in [one.pid for one in guest.job_processes(Procfs())]) == is_found

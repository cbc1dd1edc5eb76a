"""Whose GPU and whose job, from given answers of the kubelet and the API server."""

import shutil
from pathlib import Path

import msgspec
import pytest

from gpumond.daemon.kept import State
from gpumond.daemon.state import from_json, to_json
from gpumond.detect.detector import Detector
from gpumond.detect.thresholds import Thresholds
from gpumond.host import cgroups
from gpumond.host.procfs import Procfs
from gpumond.jobs.kubernetes import kubelet, pods, tracker
from gpumond.jobs.ledger import Ledger
from gpumond.jobs.meter import Meter
from gpumond.jobs.scheduler import AutoTracker
from gpumond.jobs.settings import JobSettings, KubernetesSettings
from gpumond.model.job import Hold
from gpumond.model.snapshot import Frame
from tests.support.kube_mocks import listed, pod, uid_of
from tests.support.slurm_node import Node, gpu, write

JOB = "batch/v1", "Job", "train"
STATEFUL = "apps/v1", "StatefulSet", "serve-2"
JOBSET = {"jobset.sigs.k8s.io/jobset-name": "set"}
LEADER = {f"leaderworkerset.sigs.k8s.io/{k}": v for k, v in (("name", "llm"), ("group-index", "2"))}
SLINKY = {"nodeset.slinky.slurm.net/name": "gpu"}


def slice_of(name):
    return f"kubepods-burstable-pod{uid_of(name).replace('-', '_')}.slice"


class Cluster(Node):
    """It stands in for the tracker's Services, and keeps accounts as the daemon does."""

    has_api, node = True, "gpu001"

    def __init__(self, root, monkeypatch):
        super().__init__(root, monkeypatch)
        monkeypatch.setattr(tracker, "Services", lambda *_: self)
        self.replies = {"kubelet": (None, None), "api": (None, None), "slices": ({}, "")}
        self.restart(State())

    def listing(self):
        return self.replies["kubelet"]

    def pods(self):
        return self.replies["api"]

    def uuids(self):
        return self.replies["slices"]

    def lists(self, *entries):
        self.replies["kubelet"] = kubelet.decode(memoryview(b"".join(entries))), ""

    def has(self, *items):
        self.replies["api"] = dict(map(pods._reduced, msgspec.convert(items, list[pods._Pod]))), ""

    def fails(self, *services):
        self.replies |= {name: (self.replies[name][0], "refused") for name in services}

    def restart(self, state=None):
        if state is None:
            saved = State(accounts=self.ledger.accounts(), pods=self.allocation.pods)
            state = from_json(to_json(saved), 0)
            self.replies |= {"kubelet": (None, None), "api": (None, None)}
        settings = JobSettings("", self.settings(), KubernetesSettings(Path("unused")))
        self.scheduler = AutoTracker(lambda: settings, lambda: state.pods)
        self.ledger, self.detector = Ledger(), Detector(Thresholds())
        self.ledger.take_over(state.accounts)

    def held(self, seconds=2):
        for _ in range(seconds // 2):
            self.allocation = self.tick()
            gpus = tuple(one._replace(read_at=self.now) for one in self.gpus)
            frame = Frame(self.now, gpus, self.allocation)
            self.verdict = self.detector.step(frame)
            self.usage = {one.job.id: one for one in self.ledger.update(frame, self.verdict)}
        return {job.id: [h.mig_uuid or h.gpu for h in job.holds] for job in self.allocation.jobs}

    def runs(self, index, name, process="python", below="", **details):
        path = f"0::/../../{slice_of(name)}/cri-containerd-1.scope{below}\n"
        return self.use(index, self.process(process, uid=0, cgroup=path, **details))

    def folder(self, name):
        return self.cgroups / "kubepods.slice/kubepods-burstable.slice" / slice_of(name)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return Cluster(tmp_path, monkeypatch)


@pytest.fixture
def training(cluster):
    cluster.lists(listed("ml/a", "GPU-0"), listed("ml/b", "GPU-1"))
    cluster.has(pod("ml/a", JOB), pod("ml/b", JOB))
    assert cluster.held(20) == TRAIN
    return cluster


TRAIN = {"ml/train": ["GPU-0", "GPU-1"]}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (listed("ml/a", "GPU-1", "GPU-0", resource="example.org/card"), ["GPU-0", "GPU-1"]),
        (listed("ml/a", "GPU-1::0", "GPU-1::3", resource="nvidia.com/gpu.shared"), ["GPU-1"]),
        (listed("ml/a", "MIG-2-3::1", resource="nvidia.com/mig-3g.20gb"), ["MIG-2-3"]),
        (listed("ml/a", "MIG-GPU-2/1/0"), ["MIG-2-1"]),
        (listed("ml/a", "nvidia0"), ["GPU-1"]),
        (listed("ml/a", "nvidia1/vgpu1"), ["GPU-0"]),
        (listed("ml/a", "nvidia2/gi3/vgpu0"), ["MIG-2-3"]),
        (listed("ml/a", claims=[("gpu.nvidia.com", "gpu-0"), ("nic.org", "gpu-1")]), ["GPU-1"]),
        (listed("ml/a", "0000:3b:00.2", resource="nvidia.com/hostdev"), None),
    ],
)
def test_device_ids(cluster, entry, expected):
    cluster.gpus = [gpu(0, minor=1), gpu(1, minor=0), gpu(2, instances=(1, 3))]
    cluster.replies["slices"] = {"gpu-0": "GPU-1", "gpu-1": "GPU-0"}, ""
    cluster.lists(entry)
    cluster.has(pod("ml/a"))
    assert cluster.held().get("ml/a") == expected
    assert cluster.allocation.complete


def test_a_claim_with_no_uuid_holds_what_it_opens_and_is_reported(cluster):
    cluster.lists(listed("ml/a", claims=[("gpu.nvidia.com", "gpu-0-mig-1g5gb-19-0")]))
    cluster.has(pod("ml/a"))
    cluster.runs(2, "ml/a")
    assert cluster.held() == {"ml/a": ["GPU-2"]}
    assert "gpu-0-mig" in cluster.allocation.mismatches[0].text
    assert not cluster.allocation.complete


@pytest.mark.parametrize(
    ("owner", "labels", "expected"),
    [
        (JOB, {}, ["train"]),
        (JOB, JOBSET, ["set"]),
        (("kubeflow.org/v1", "PyTorchJob", "bert"), {}, ["bert"]),
        (("batch.volcano.sh/v1alpha1", "Job", "lava"), {}, ["lava"]),
        (STATEFUL, LEADER, ["llm-2"]),
        (STATEFUL, {}, ["a", "b"]),
        (("apps/v1", "ReplicaSet", "web"), JOBSET | LEADER, ["a", "b"]),
        (None, {"batch.kubernetes.io/job-name": "train"} | SLINKY, ["a", "b"]),
        (("batch/v1", "Job", "../other/train"), {}, ["a", "b"]),
    ],
)
def test_workloads_end_at_their_namespace(cluster, owner, labels, expected):
    names = "ml/a", "ml/b", "other/a"
    cluster.lists(*(listed(name, f"GPU-{n}") for n, name in enumerate(names)))
    cluster.has(*(pod(name, owner, labels) for name in names))
    assert list(cluster.held()) == [*(f"ml/{one}" for one in expected), f"other/{expected[0]}"]
    assert [job.account for job in cluster.allocation.jobs][-2:] == ["ml", "other"]
    assert [one[2:5] for one in cluster.allocation.pods] == [(*n.split("/"), "main") for n in names]


def test_a_job_waits_for_a_late_api_server_and_ignores_later_labels(cluster):
    cluster.lists(listed("ml/a", "GPU-0"))
    assert cluster.held(40) == {}
    assert not cluster.allocation.complete
    assert cluster.allocation.pods[0][:2] == (Hold("GPU-0"), None)
    cluster.has(pod("ml/a", JOB))
    assert list(cluster.held()) == ["ml/train"]
    cluster.has(pod("ml/a", JOB, JOBSET))
    assert list(cluster.held()) == ["ml/train"]


def test_a_pod_that_became_its_own_job_stays_so_through_a_restart(cluster):
    cluster.lists(listed("ml/a", "GPU-0"))
    cluster.fails("api")
    assert list(cluster.held(64)) == ["ml/a"]
    assert cluster.allocation.services == {"kubelet": "", "api_server": "refused"}
    cluster.restart()
    cluster.lists(listed("ml/a", "GPU-0"))
    cluster.has(pod("ml/a", JOB))
    assert list(cluster.held()) == ["ml/a"]


@pytest.mark.parametrize("api_fails", [False, True])
@pytest.mark.parametrize("we_restart", [None, 0, 1, 2])
def test_a_kubelets_restart_ends_no_job_and_loses_no_account(training, api_fails, we_restart):
    cluster, start, api = training, training.usage["ml/train"].start, training.replies["api"]
    stages = None, [], [listed("ml/a", "GPU-0"), listed("ml/b")]
    for stage, entries in enumerate(stages):
        if stage == we_restart:
            cluster.restart()
            cluster.held()
        cluster.replies["api"] = (None, "refused") if api_fails else api
        cluster.fails("kubelet") if entries is None else cluster.lists(*entries)
        for _ in range(60 if entries is None else 4):
            cluster.held()
            assert cluster.usage["ml/train"].end is None
    cluster.lists(listed("ml/a", "GPU-0"), listed("ml/b", "GPU-1"))
    assert cluster.held(40) == TRAIN
    assert (cluster.usage["ml/train"].start, cluster.usage["ml/train"].end) == (start, None)
    assert cluster.usage["ml/train"].split.total == pytest.approx(2 * (cluster.now - start), abs=25)


def test_pods_end_when_they_finish_even_if_still_listed(training):
    training.has(pod("ml/a", JOB, phase="Succeeded"), pod("ml/b", JOB))
    assert training.held() == {"ml/train": ["GPU-1"]}
    training.has()  # the kubelet's last reply is older than their deletion
    training.held()
    training.lists()
    assert (training.held(), training.allocation.pods) == ({}, ())


def test_without_the_api_server_a_pod_ends_when_its_gpu_is_taken_or_it_stays_unlisted(cluster):
    cluster.has_api = False
    cluster.lists(listed("ml/a", "GPU-0"), listed("ml/b", "GPU-1"))
    pid = cluster.runs(1, "ml/b")
    assert list(cluster.held()) == ["ml/a", "ml/b"]
    assert cluster.allocation.owners[pid].job_id == "ml/b"
    cluster.lists(listed("ml/c", "GPU-0"))
    assert list(cluster.held(20)) == ["ml/b", "ml/c"]
    assert list(cluster.held(20)) == ["ml/c"]


def test_while_both_fail_a_pod_lasts_as_long_as_its_cgroup(training):
    for name in "ml/a", "ml/b":
        training.folder(name).mkdir(parents=True)
    training.held()
    training.fails("kubelet", "api")
    assert training.held(100) == TRAIN
    shutil.rmtree(training.folder("ml/a"))
    assert training.held() == {"ml/train": ["GPU-1"]}


@pytest.mark.parametrize("we_restart", [False, True])
@pytest.mark.parametrize(("owner", "labels"), [(JOB, {}), (None, {}), (STATEFUL, LEADER)])
def test_a_workload_that_is_made_again_is_another_run(cluster, owner, labels, we_restart):
    cluster.lists(listed("ml/a", "GPU-0"))
    cluster.has(pod("ml/a", owner, labels))
    (job_id,) = cluster.held(60)
    if we_restart:
        cluster.restart()
    again = cluster.now
    cluster.lists(listed("ml/a", "GPU-0"))
    cluster.has(pod("ml/a", owner, labels, made="again"))
    assert list(cluster.held(6)) == [job_id]
    assert cluster.usage[job_id].start > again


def test_a_new_run_waits_until_the_last_has_stopped(training):
    old, new = pod("ml/a", JOB, deletionTimestamp="now"), pod("ml/c", JOB, made="again")
    training.lists(listed("ml/a", "GPU-0"), listed("ml/c", "GPU-2"))
    training.has(old, new)
    assert training.held(100) == {"ml/train": ["GPU-0"]}
    training.lists(listed("ml/c", "GPU-2"))
    training.has(new)
    assert training.held() == {"ml/train": ["GPU-2"]}


def test_a_pod_that_is_named_like_a_job_does_not_join_it(training):
    training.lists(listed("ml/a", "GPU-0"), listed("ml/b", "GPU-1"), listed("ml/train", "GPU-2"))
    training.has(pod("ml/a", JOB), pod("ml/b", JOB), pod("ml/train"))
    assert training.held(64) == TRAIN | {"ml/train.pod": ["GPU-2"]}


def test_strays_are_other_pods_and_the_hosts_processes(training):
    training.lists(listed("ml/a", "GPU-0"), listed("ml/b", "GPU-1"), listed("x/thief"))
    training.has(pod("ml/a", JOB), pod("ml/b", JOB), pod("x/thief", JOB))
    training.runs(0, "ml/a")
    for name in "nvidia-device-p", "nvidia-cuda-mps", "dcgm-exporter":
        training.runs(0, f"system/{name}", name)
    thief = training.runs(1, "x/thief")
    forger = training.use(
        0, training.process("python", cgroup=f"0::/user.slice/{slice_of('ml/a')}")
    )
    training.held(120)
    strays = [one for one in training.verdict.findings if one.kind == "stray_process"]
    found = {process.pid: one.job_id for one in strays for process in one.evidence.processes}
    assert found == {thief: "x/train", forger: None}


def test_slurm_in_a_pod_is_slurm_but_a_title_is_not_enough(cluster):
    names = "slurm/a", "slurm/b", "ml/c"
    cluster.lists(*(listed(name, f"GPU-{n}") for n, name in enumerate(names)))
    slinky, forged = pod("slurm/b", None, SLINKY, privileged=True), pod("ml/c", None, SLINKY)
    cluster.has(pod("slurm/a"), slinky, forged)
    stepd = cluster.process("slurmstepd", uid=0, title="slurmstepd: [8.0]")
    cluster.runs(0, "slurm/a", below="/system.slice/slurmstepd.scope/job_7/step_0/user/task_0")
    cluster.runs(1, "slurm/b", parent=stepd)
    cluster.runs(2, "ml/c", parent=stepd)
    assert cluster.held() == {"7": ["GPU-0"], "8": ["GPU-1"], "ml/c": ["GPU-2"]}


def test_slurm_in_a_pod_needs_no_api_server(cluster):
    cluster.has_api = False
    cluster.lists(listed("slurm/a", "GPU-0", "GPU-1"))
    cluster.runs(0, "slurm/a", below="/slurmstepd.scope/job_7/step_0/user/task_0")
    assert cluster.held() == {"7": ["GPU-0"]}


def test_a_jobs_pods_add_up_and_cpu_time_outlasts_them(training):
    for name, seconds in ("ml/a", 3), ("ml/b", 4):
        write(training.folder(name) / "cpu.stat", f"usage_usec {seconds * 10**6}\n")
        write(training.folder(name) / "memory.stat", "anon 100\nshmem 10\n")
    meter = Meter(Procfs(str(training.proc)))
    (usage,) = meter.read(training.tick(), 0).values()
    assert (usage.cpu_seconds, usage.memory_bytes) == (7, 220)
    training.has(pod("ml/a", JOB, phase="Succeeded"), pod("ml/b", JOB))
    (usage,) = meter.read(training.tick(), 10).values()
    assert (usage.cpu_seconds, usage.memory_bytes) == (7, 110)


def test_throttling_is_found_from_outside_the_cgroup_namespace(cluster):
    container = cluster.folder("ml/a") / "crio-1.scope"
    container.mkdir(parents=True)
    lineage = cgroups.cpu_lineage(
        str(cluster.cgroups), f"0::/../../{slice_of('ml/a')}/crio-1.scope"
    )
    assert lineage[-2:] == [str(container.parent), str(container)]
    assert (
        cgroups.cpu_lineage(str(cluster.cgroups), f"0::/../{slice_of('ml/b')}/crio-1.scope") == []
    )


def test_a_pod_under_cgroups_v1(tmp_path):
    uid = uid_of("ml/a")
    inner = f"kubepods/burstable/pod{uid}"
    write(tmp_path / "memory" / inner / "memory.stat", "total_rss 100\n")
    write(tmp_path / "cpu,cpuacct" / inner / "cpuacct.usage", "2000000000\n")
    write(tmp_path / "cpuset" / inner / "cpuset.cpus", "0-63\n")
    membership = f"7:memory:/../../pod{uid}/c1\n3:cpu,cpuacct:/../../pod{uid}/c1\n0::/\n"
    assert cgroups.pod_in(membership) == uid
    assert cgroups.usage(cgroups.pod_folder(str(tmp_path), uid))[:3] == (2, None, 100)
    assert cgroups.cpu_lineage(str(tmp_path), membership)[-1] == f"{tmp_path}/cpu/{inner}/c1"

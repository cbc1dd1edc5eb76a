import pytest

from gpumond.cli.main import main
from tests.support.slurm_node import ALICE

SERVICE = "0::/system.slice/serve@1.service/worker"
OWN_SLICE = "0::/user.slice/user-1001.slice/user@1001.service/system.slice/serve@1.service"


@pytest.mark.parametrize(
    ("processes", "cgroups", "process", "allowed"),
    [
        (("burn-in-of-the-gpus",), (), {"name": "burn-in-of-the-", "uid": 0}, True),
        (("serve",), (), {"name": "serve"}, False),
        ((f"{ALICE}:ser*",), (), {"name": "serve"}, True),
        (("root:*",), (), {"name": "python", "uid": 0}, True),
        (("root:*",), (), {"name": "root:*"}, False),
        ((), ("/system.slice/serve@*.service",), {"name": "x", "cgroup": SERVICE}, True),
        ((), ("/system.slice/serve",), {"name": "x", "cgroup": SERVICE}, False),
        ((), ("/*/serve@1.service",), {"name": "x", "cgroup": OWN_SLICE}, False),
        ((), ("/site/",), {"name": "x", "cgroup": "3:cpu:/\n1:name=systemd:/site/a"}, True),
    ],
)
def test_what_a_site_names_and_a_user_cannot_fake(node, processes, cgroups, process, allowed):
    node.watch(allowed_processes=processes, allowed_cgroups=cgroups)
    pid = node.use(0, node.process(**process))
    assert node.tick().owners[pid].infrastructure == allowed


def test_a_jobs_process_stays_its_jobs(node):
    node.watch(allowed_processes=(f"{ALICE}:*",))
    pid = node.use(1, node.start("7", "gpu:1(IDX:0)"))
    owner = node.settle().owners[pid]
    assert (owner.job_id, owner.infrastructure) == ("7", False)


@pytest.mark.parametrize(
    "flag", ["processes=/usr/bin/serve", "processes=root:", "cgroups=serve.service", "cgroups=/"]
)
def test_an_entry_that_could_never_be_meant_is_refused(flag, capsys):
    assert main(["run", f"--slurm.allowed-{flag}"]) and "expected" in capsys.readouterr().err

"""The demo's jobs as Kubernetes workloads. As a program, it is gpumond with such a demo.

A job of the account `language` is pid-language/train. Its GPU 5 on node n1 is in the pod
train-n1-5. The namespace begins like a launcher's id, which must not matter.
"""

import sys
from pathlib import Path

from gpumond.cli.main import main
from gpumond.model.job import PodHold
from gpumond.sources.demo.node import DemoNode

COMMAND = [sys.executable, Path(__file__)]
_as_slurm = DemoNode.__init__


def as_workloads(self, scenario, node, clock):
    _as_slurm(self, scenario, node, clock)
    old = self._allocation
    new = {
        job.id: job._replace(
            id=f"pid-{job.account}/train" + (job.id if number > 2 else ""),
            user="",
            account=f"pid-{job.account}",
            partition="",
            source="kubelet",
        )
        for number, job in enumerate(old.jobs)
    }
    self._allocation = old._replace(
        jobs=tuple(new.values()),
        owners={pid: one._replace(job_id=new[one.job_id].id) for pid, one in old.owners.items()},
        scheduler="kubernetes",
        pods=tuple(
            PodHold(hold, job.id, job.account, f"train-{node}-{hold.gpu[-1]}", "main")
            for job in new.values()
            for hold in job.holds
        ),
        services={"kubelet": "", "api_server": ""},
    )


if __name__ == "__main__":
    DemoNode.__init__ = as_workloads
    sys.exit(main())

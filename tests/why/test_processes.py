"""A job's processes by their cgroups. tests/system/test_why.py has a Slurm without them."""

import os

from gpumond.host.procfs import Procfs
from gpumond.jobs.slurm.srun import OWN_MARK, job_processes
from gpumond.stacks.node import ranks_among

JOB, OTHER = "s5K1KKYAYG5D00", "s5K1KKYAYG5E00"  # SLUIDs, which do not hold the number


def test_all_steps_count_but_not_our_own_nor_scripts_nor_other_jobs(tmp_path):
    me = os.getpid()
    table = {
        me + 1: (1, "slurm_script", JOB, ""),
        me + 2: (me + 1, "srun", JOB, ""),
        me + 3: (1, "python", JOB, "SLURM_STEP_ID=0\0SLURM_PROCID=0"),
        me + 4: (1, "a.out", JOB, "SLURM_STEP_ID=1\0SLURM_PROCID=0"),
        me + 5: (1, "bash", JOB, "SLURM_STEP_ID=2\0SLURM_PROCID=0"),
        me + 6: (1, "python", OTHER, "SLURM_JOB_ID=7\0SLURM_STEP_ID=0\0SLURM_PROCID=1"),
        me + 7: (me, "python", JOB, ""),
        me: (1, "python", JOB, f"{OWN_MARK}=1"),
    }
    for pid, (parent, name, job, variables) in table.items():
        files = {
            "status": f"Name:\t{name}\nState:\tS\nPPid:\t{parent}\nUid:\t{os.getuid()}\n",
            "cgroup": f"0::/system.slice/slurmstepd.scope/{job}/step_0/user\n",
            "environ": variables,
            "cmdline": name,
            f"task/{pid}/stat": f"{pid} ({name}) S {parent}{' 0' * 30}",
            f"task/{pid}/children": " ".join(str(p) for p in table if table[p][0] == pid),
        }
        (tmp_path / f"{pid}/task/{pid}").mkdir(parents=True)
        for path, text in files.items():
            (tmp_path / str(pid) / path).write_text(text)
    procfs = Procfs(str(tmp_path))
    assert ranks_among(procfs, job_processes(procfs, "7", "n1")) == [me + 3, me + 4]

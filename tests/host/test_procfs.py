import ast
import os
import re
from pathlib import Path

import gpumond
from gpumond.host.procfs import Procfs, Stat, parse_stat
from gpumond.host.programs import RANK_VARIABLES, world_size

SOURCE = Path(gpumond.__file__).parent


def test_a_name_may_look_like_the_end_of_the_name():
    text = "7 (a) R (b) S 1 0 0 0 -1 64 0 0 0 0 1 2 3 4 20 0 1 0 99 0 0\n"
    assert parse_stat(text) == Stat(7, "a) R (b", "S", 1, 99, forked=True, cpu_ticks=10)
    assert parse_stat(text[:30]) is None


def test_this_process_reads_as_it_is():
    procfs, pid = Procfs(), os.getpid()
    assert pid in procfs.pids()
    assert procfs.stat(pid).parent == procfs.task(pid).parent == os.getppid()
    assert 2**20 < procfs.memory(pid)["RssAnon"] < procfs.memory(pid)["VmSize"]


def test_the_number_of_ranks_is_the_innermost_launchers():
    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    assert world_size(slurm) == world_size(slurm | {"PMIX_RANK": "0"}) == 2
    assert world_size(slurm | {"RANK": "3", "WORLD_SIZE": "16"}) == 16
    assert world_size(slurm | {"PMI_ID": "3"}) is None


def test_the_tracer_knows_the_same_rank_variables():
    source = (SOURCE / "profile/startup/_gpumond_tracer.py").read_text()
    copy = re.search("^_RANKS = (.*)", source, re.MULTILINE)[1]
    assert ast.literal_eval(copy) == tuple(RANK_VARIABLES)

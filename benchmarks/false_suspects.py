"""How often `why` blames a healthy job: python -m benchmarks.false_suspects [LOOKS [KIND...]]"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from gpumond.analysis.why import Answer
from gpumond.host.procfs import Procfs
from gpumond.stacks.node import sample_node
from tests.support.late import LateJob

KINDS = "even", "computing", "communicating", "trainer", "lightning"


def main(looks="20", *kinds):
    for kind in kinds or KINDS:
        with tempfile.TemporaryDirectory() as folder, LateJob(Path(folder), kind, 10**9) as job:
            job.launch().wait_for_ranks()
            nodes = (sample_node(Procfs(), job.pids, False) for _ in range(int(looks)))
            print(kind, dict(Counter(Answer("1", [node]).outcome for node in nodes)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

from unittest.mock import Mock

import pytest

from gpumond.daemon.config import Config
from gpumond.daemon.journal import Journal
from gpumond.daemon.pipeline import Pipeline
from gpumond.export.status import status
from gpumond.health.doctor.gpus import examine_jobs
from gpumond.model.job import Mismatch
from tests.support.slurm_node import BOB, gpu, write


@pytest.fixture
def watched(node):
    """Gives the warnings in the log and doctor's limits, after a few ticks."""
    log = Mock()
    journal = Journal(log, 0)
    blank = Pipeline(Config()).snapshot()

    def look():
        for _ in range(3):
            frame = blank.frame._replace(allocation=node.settle())
            journal.note(snapshot := blank._replace(frame=frame), 0)
        results = examine_jobs(Mock(status=status(snapshot)), Config(slurm=node.config))
        return [call.kwargs["problem"] for call in log.warning.call_args_list], str(list(results))

    return look


def test_a_job_on_none_of_its_listed_gpus_is_believed_and_reported_once(node, watched):
    node.use(2, node.start(7, "gpu:1(IDX:0)"))
    assert node.held() == {"7": ["GPU-2"]}
    assert not node.tick().complete
    watched()
    node.end(7)
    logged, said = watched()
    assert logged == ["job 7 opened GPU 2, but is listed with GPU 0"]
    assert logged[0] in said
    assert "ConstrainDevices" in said and "Name each file" not in said
    assert node.tick(86400).mismatches == ()


def test_a_job_that_strays_is_reported_and_keeps_its_list(node):
    node.use(0, node.use(1, node.start(7, "gpu:1(IDX:1)")))
    node.use(2, node.start(8, "gpu:1(IDX:2)"))
    node.use(2, node.start(9, "gpu:1(IDX:3)", uid=BOB))
    assert node.held() == {"7": ["GPU-1"], "8": ["GPU-2"], "9": ["GPU-3"]}
    assert sorted(one.text for one in node.tick().mismatches) == [
        "job 7 opened GPU 0, but is listed with GPU 1",
        "job 9 opened GPU 2, but is listed with GPU 3",
    ]


def test_the_wrong_mig_instance_is_a_mismatch_and_the_right_one_is_none(node):
    node.gpus = [gpu(0, instances=(1, 2, 3))]
    node.use(0, node.start(7, "gpu:1(IDX:0)"), gpu_instance=2)
    node.use(0, node.start(8, "gpu:1(IDX:2)"), gpu_instance=3)
    assert node.held() == {"7": ["MIG-0-2"], "8": ["MIG-0-3"]}
    assert node.tick().mismatches == (Mismatch("job 7 opened GPU 0.2, but is listed with GPU 0.1"),)


def test_a_mapping_file_is_held_against_the_use_too(node):
    node.watch(mapping_dir=write(node.root / "map/0", "7\n").parent, lookup=False)
    node.use(3, node.start(7))
    assert node.held() == {"7": ["GPU-3"]}
    assert node.tick().mismatches == (Mismatch("job 7 opened GPU 3, but is listed with GPU 0"),)


def test_a_mapping_file_that_matches_no_gpu_is_reported_and_leaves_none_free(node, watched):
    folder = node.root / "map"
    node.watch(mapping_dir=folder, lookup=False)
    for name, text in {"9": "7", "8": "", ".0.tmp": "7", "1": "8", "GPU-1": "8"}.items():
        write(folder / name, text)
    node.start(7)
    logged, said = watched()
    assert logged == ["no GPU matches the mapping file '9'"]
    assert logged[0] in said
    assert "Name each file" in said and "ConstrainDevices" not in said
    assert not node.tick().complete
    (folder / "9").rename(folder / "0")
    assert (node.tick().complete, node.tick().mismatches) == (True, ())

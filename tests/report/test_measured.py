"""Reports on a real GPU's recordings, of which each step's true times are known."""

import pytest

from gpumond.history.runs.nodes import InputFile
from gpumond.model.snapshot import Origin
from gpumond.views.report.document import document
from tests.support import truth
from tests.support.runs import kinds, summary_of


def phase(name):
    return truth.phases(truth.FOLDERS[0])["gpt", name]


def report(*nodes, seconds=150):
    """Each node is the names of the phases that its GPUs play."""
    runs = (truth.frames([phase(name).loop(seconds) for name in names]) for names in nodes)
    files = (InputFile(f"n{n}", Origin(f"n{n}"), on_node(n, run)) for n, run in enumerate(runs))
    return document(summary_of(*files))


def on_node(number, run):
    """The GPUs of different nodes have different UUIDs."""
    for frame in run:
        (job,) = frame.allocation.jobs
        gpus = tuple(
            gpu._replace(card=gpu.card._replace(uuid=f"{gpu.card.uuid}-{number}"))
            for gpu in frame.gpus
        )
        holds = tuple(hold._replace(gpu=f"{hold.gpu}-{number}") for hold in job.holds)
        allocation = frame.allocation._replace(jobs=(job._replace(holds=holds),))
        yield frame._replace(gpus=gpus, allocation=allocation)


def listed(found):
    return [finding["kind"] for finding in found["findings"]]


def test_a_healthy_run_earns_its_all_clear():
    verdict = report(["healthy"] * 2, seconds=60)["verdict"]
    assert verdict["state"] == "fine"
    assert verdict["text"].startswith("No stall, waiting, imbalance, hang or slow card was found")


@pytest.mark.parametrize("seconds", [20, 50])
def test_a_short_run_that_waits_says_so(seconds):
    found = report(["waits-much"], seconds=seconds)
    assert (kinds(found), listed(found)) == (["outside_wait"], [])
    share = found["advice"][0]["seconds_at_stake"] / found["total"]["seconds"]
    assert share == pytest.approx(phase("waits-much").waiting, abs=0.1)


def test_nodes_that_all_wait_get_one_finding_and_one_piece_of_advice():
    found = report(["waits-much"] * 2, ["waits-much"] * 2)
    assert (kinds(found), listed(found)) == (["outside_wait"], ["waiting"])
    assert found["total"]["waiting_seconds"] == pytest.approx(
        2 * report(["waits-much"] * 2)["total"]["waiting_seconds"], abs=0.01
    )


@pytest.mark.parametrize("late", ["stalls", "healthy"])
@pytest.mark.parametrize("beside", [0, 1])
def test_a_late_rank_explains_another_nodes_waiting(late, beside):
    assert listed(report(["waits-much"] * 2)) == ["waiting"]
    found = report(["waits-much"] * 2, ["waits-much"] * beside + [late])
    assert found["verdict"]["text"] == f"GPU {beside} on n1 holds the rest up"
    assert kinds(found) == ["slow_rank"] and "waiting" not in listed(found)

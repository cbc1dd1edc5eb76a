"""A log with no index, whose polls stall or lose rows."""

import pytest

from tests.support.logs import START

GPUS = 4


def log_of(runs):
    """Each run is the GPUs whose rows come with no pause. A GPU draws 100 W plus its index."""
    runs = ["0123"] * 20 + runs
    return "timestamp,utilization.gpu,power.draw\n" + "".join(
        f"{START + second + 0.001 * row:.3f},50,{100 + int(gpu)}\n"
        for second, run in enumerate(runs)
        for row, gpu in enumerate(run)
    )


def misplaced(log):
    return [
        gpu.card.index
        for frame in log.frames
        for gpu in frame.gpus
        if gpu.values["power_watts"] != 100 + gpu.card.index
    ]


@pytest.mark.parametrize(
    "runs", ["0 123 0123", "012 3 0123", "0 1 23 0123", "0 1230123 0123", "0 123 0 123", "01 23"]
)
def test_a_stall_in_mid_poll_moves_no_row(read, runs):
    log = read(log_of(runs.split()))
    assert (misplaced(log), len(log.frames[0].gpus)) == ([], GPUS)


@pytest.mark.parametrize("after", ["0123 0123 0123", "0123 0 123 0123", "012 0123"])
def test_a_lost_row_spoils_its_own_poll_only(read, after):
    assert misplaced(read(log_of(["023", *after.split()]))) == [1, 2]

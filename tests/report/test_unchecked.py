"""A report calls a run fine only where it looked and all was well."""

import pytest

from gpumond.history.runs.nodes import InputFile
from gpumond.model.gpu import Gpu
from gpumond.model.snapshot import Origin
from gpumond.views.page import html
from gpumond.views.report import text
from gpumond.views.report.document import document
from tests.support.runs import START, frames, play, report_of, source, summary_of

HEALTHY = play("gpt-healthy", 120)


def never_answering(run, origin):
    def lose(frame):
        return frame._replace(gpus=(frame.gpus[0], Gpu(frame.gpus[1].card, fault="denied")))

    return summary_of(InputFile("run", origin, map(lose, frames(run, run, every=10))))


def test_a_healthy_run_leaves_nothing_open():
    report = report_of(HEALTHY, HEALTHY, every=10)
    assert (report["verdict"]["state"], report["unchecked"]) == ("fine", [])
    assert "Could not judge" not in text.full(report)


@pytest.mark.parametrize(
    ("gpu", "every", "words"),
    [
        (play("gpt-healthy", 120, ["power_watts"]), 10, "no power"),
        (play("gpt-healthy", 120, ["utilization_ratio"]), 10, "no utilization"),
        (HEALTHY, 100, "too few readings"),
        (HEALTHY + play("gpt-waiting-3", 240), 10, "no GPU here is proven"),
        (HEALTHY * 8 + play("hang-spinning", 200), 10, "only spun"),
    ],
    ids=["no-power", "mig", "few", "all-wait", "ends-spinning"],
)
def test_what_could_not_be_judged_is_said_and_is_never_fine(gpu, every, words):
    report = report_of(gpu, gpu, every=every)
    assert report["verdict"]["state"] != "fine"
    assert words in " ".join(report["unchecked"])


def test_minutes_of_spinning_at_the_end_come_before_any_advice():
    gpu = play("gpt-stalled-1", 600) + play("hang-spinning", 200)
    assert "of spinning, which may be a hang" in report_of(gpu, gpu, every=10)["verdict"]["text"]


@pytest.mark.parametrize("run", [HEALTHY, play("idle-no-process", 120)], ids=["busy", "idle"])
def test_a_gpu_that_never_answered_is_unknown_in_every_view(run):
    summary = never_answering(run, Origin())
    report = document(summary)
    assert report["verdict"]["state"] == "unknown"
    assert [report["gpus"][1][f"{state}_seconds"] for state in ("idle", "unknown")] == [None, 118]
    for view in text.full(report), text.brief(summary), html.page([(None, summary, report)]):
        assert "Could not judge" in view
        assert "Nothing is known of GPU 1" in view
    assert "unknown 50%" in text.full(report)


def test_what_holds_on_many_nodes_is_said_once():
    gpu = play("gpt-healthy", 60, ["power_watts"])
    nodes = (source(gpu, node=node, every=10, start=START) for node in "abcde")
    (sentence,) = document(summary_of(*nodes))["unchecked"]
    assert sentence.startswith("On a, b, c and 2 more: GPU 0 gave no power")

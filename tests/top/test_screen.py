"""What `top` shows of a job on many nodes, from made-up updates."""

import re

import pytest

from gpumond.analysis.why import Answer
from gpumond.detect.thresholds import Thresholds
from gpumond.model.rank import Call, NodeSamples, RankSample, Round, TaskSample
from gpumond.top.board import STALE_SECONDS, Board
from gpumond.top.demo import Demo
from gpumond.top.screen import Screen
from gpumond.top.table import ASCII, UNICODE
from gpumond.top.update import Update
from tests.why.test_answer import WAITING, at, look

pytestmark = pytest.mark.slow

NODES = [f"n{number:02}" for number in range(64)]
TICKS, EVERY = 50, 4


@pytest.fixture(scope="module")
def played():
    """The updates of a node that waits, and of one that holds the others up."""

    def play(scenario):
        demo = Demo(scenario, "any")
        for _ in range(TICKS):
            demo._pipeline.clock.skew += EVERY
            yield demo.tick()

    return {scenario: list(play(scenario)) for scenario in ("waiting", "mismatch")}


def fed(played, nodes, odd, silent=(), noun="node"):
    """The nodes' own findings are dropped, so that any finding is the detector's across them."""
    board = Board("4242", nodes, Thresholds(), noun)
    for tick in range(TICKS):
        for place, node in enumerate(nodes):
            if node not in silent or (TICKS - tick) * EVERY > 2 * STALE_SECONDS:
                status, ranks, *_ = played["mismatch" if node == odd else "waiting"][tick]
                own = status["findings"] if node != odd else []
                ranks = [
                    one._replace(sample=one.sample._replace(rank=8 * place + one.sample.rank))
                    for one in ranks
                ]
                board.take(node, Update(status | {"findings": own}, ranks), tick * EVERY)
        board.judge(tick * EVERY)
    return board


def text(screen, width=80, height=24, answer=None):
    lines = ["".join(text for text, _ in line) for line in screen.lines(width, height, answer)]
    assert len(lines) <= height and max(map(len, lines)) <= width
    return "\n".join(lines)


@pytest.fixture(scope="module")
def large(played):
    return fed(played, NODES, odd="n41", silent=["n17"])


def test_64_nodes_fit_one_screen_with_the_odd_ones_first(large):
    print(shown := text(Screen(large, UNICODE)))
    assert "job 4242, 64 nodes, 1 without readings" in shown
    (alert,) = large.alerts
    assert (alert.kind, alert.suspects) == ("power_util_mismatch", {("n41", 5)})
    assert "503 GPUs on 63 nodes wait about 55%" in alert.evidence
    assert "for rank 333 (GPU 5, pid 424205) on n41" in alert.evidence
    nodes = re.findall(r"^..(n\d\d) ", shown.partition("History")[2], re.M)
    assert nodes[:3] == ["n41", "n17", "n00"]
    assert re.search(r"^>!  5 .* late 333 ", shown, re.M)
    assert re.search(r"^ !n17 +no answer for 2\d s$", shown, re.M)
    assert re.search(rf"^  \+{64 - len(nodes)} nodes .*W ", shown, re.M)
    assert all(figure in shown for figure in ("Power", "Memory", "Step", "FLOP", "CPU", "RAM"))


def test_pods_are_called_pods(played):
    shown = text(Screen(fed(played, NODES[:20], odd="n01", noun="pod"), ASCII))
    assert "job 4242, 20 pods" in shown and re.search(r"GPUs on 20 pods.*\+\d+ pods", shown, re.S)
    assert "nodes" not in shown


@pytest.mark.parametrize(
    ("job", "age", "is_named"), [("7", 90, True), ("8", 0, False), ("7", 200, False)]
)
def test_a_hangs_advice_follows_the_stacks_that_were_taken_in_it(played, job, age, is_named):
    status, elsewhere = played["waiting"][-1].status, "It may be another node's."
    hang = {"kind": "hang", "job_id": "7", "start": status["time"] - 100, "advice": elsewhere}
    hang = status["findings"][0] | hang | {"suspects": [], "processes": []}
    board = Board("", ["n1"], Thresholds())
    board.take_answer(Answer(job, [look({0: WAITING, 1: at(28), 2: WAITING})]), -age)
    board.take("n1", Update(status | {"findings": [hang]}), 0)
    board.judge(0)
    (alert,) = board.alerts
    assert (alert.advice != elsewhere, alert.late == {("n1", 101)}) == (is_named, is_named)
    assert not is_named or "another node" not in alert.advice


def test_every_node_can_be_reached_and_opened(large):
    screen = Screen(large, ASCII)
    text(screen)
    screen.move(1000)
    assert ">" + " n63" in text(screen)
    screen.fold()
    text(screen)
    screen.move(8)
    assert re.search(r"^>   7 .* 511 ", text(screen), re.M)


@pytest.mark.parametrize("width", [1, 20, 60, 80, 100, 250])
@pytest.mark.parametrize("height", [1, 3, 10, 100])
def test_any_window_is_filled_and_not_overrun(large, width, height):
    assert len(text(Screen(large, UNICODE), width, height).split("\n")) == height


def test_a_silent_node_is_never_all_is_well(played):
    board = Board("4242", NODES[:2], Thresholds())
    update = played["waiting"][0]
    board.take("n00", update._replace(status=update.status | {"findings": [], "unchecked": []}), 0)
    board.judge(0)
    assert "n01: No readings: starting" in text(Screen(board, ASCII))
    board.judge(60)
    shown = text(Screen(board, ASCII))
    assert "n00, n01: No readings: no answer for 60 s" in shown
    assert not re.search(r"\dW|No findings", shown)


def test_frames_and_names_stay_text(played):
    board, (status, ranks, *_) = Board("4242", ["n"], Thresholds()), played["waiting"][0]
    board.take("n", Update(status, [one._replace(name="\x1b[2J\n[b]") for one in ranks]), 0)
    board.judge(0)
    screen = Screen(board, ASCII)
    assert r"\x1b[2J\n[b]" in text(screen, 200)
    stack = (Call("\x1b]0;x\x07", "/home/\x9b2J.py", 3),)
    rounds = (Round(0, (RankSample(TaskSample(1, "running", stack=stack), rank=0),)),)
    screen.turn_to("stack")
    shown = text(screen, answer=Answer("4242", [NodeSamples("n", rounds)]))
    assert r"> \x1b]0;x\x07, home/\x9b2J.py:3" in shown and shown.replace("\n", "").isprintable()

"""Every kind and cause has its row and shows in a report, and a stall is told once."""

import re
from html import unescape
from pathlib import Path
from typing import get_args

import pytest

from gpumond.analysis.advice import advisor
from gpumond.analysis.advice.evidence import Advice, AdviceKind, Bottleneck, Fact
from gpumond.detect.hardware import faults
from gpumond.model.evidence import Scraped
from gpumond.model.finding import Finding, Kind
from gpumond.model.rank import HostCause, Shortage
from gpumond.model.xids import Action, cause_of
from gpumond.traces.flight.blame import Cause
from gpumond.views.page import html
from gpumond.views.report import document as documents
from gpumond.views.report import text
from gpumond.wording import advice as advice_words
from gpumond.wording import headline as headline_words
from gpumond.wording.catalogue import ADVICE, CAUSES, FINDINGS, step
from gpumond.wording.next_steps import Situation, held_up_step
from tests.support.runs import START, play, source, summary_of


@pytest.fixture(scope="module")
def healthy():
    return summary_of(source(play("gpt-healthy", 12)))


def shown(summary):
    """The report, and the words of its text and of its page."""
    report = documents.document(summary)
    page = unescape(re.sub("<[^>]*>", "", html.page([(None, summary, report)])))
    return report, [plain(view) for view in (text.full(report), page)]


def plain(words):
    return "".join(words.split())


def test_a_backtick_in_a_sentence_stays_text(healthy):
    sentence = "Left out the file `a` (`b` c): run `gpumond doctor`."
    for view in shown(healthy._replace(unseen=(sentence,)))[1]:
        assert plain(sentence) in view


def test_every_kind_and_cause_has_its_row():
    assert FINDINGS.keys() == set(get_args(Kind))
    assert ADVICE.keys() == set(get_args(AdviceKind))
    causes = {*get_args(HostCause), *get_args(Shortage), *get_args(Cause)}
    causes.update(cause_of(code, one) for code in range(200) for one in get_args(Action))
    causes.update(cause for _, cause in faults._FAULT_READINGS.values())
    assert causes <= CAUSES.keys()
    assert all(row.step for rows in (FINDINGS, ADVICE, CAUSES) for row in rows.values())


def test_every_fact_and_topic_of_the_analysis_has_its_words():
    code = "".join(path.read_text() for path in Path(advisor.__file__).parent.glob("*.py"))
    facts = set(re.findall(r'Fact\("(\w+)"', code))
    topics = set(re.findall(r'Headline\("\w+", "(\w+)"', code))
    assert "gaps" in facts and facts <= {*advice_words._CLAUSES, *advice_words._ENDINGS}
    assert "hang" in topics and topics <= headline_words._TEXTS.keys()


def test_every_kind_and_cause_of_a_finding_shows_in_each_view(healthy):
    gpus = (healthy.gpus[0].ref.card,)
    cases = [*((kind, None) for kind in FINDINGS), *(("throttled", cause) for cause in CAUSES)]
    found = (Finding(k, "info", gpus, gpus, START, START, Scraped(), cause) for k, cause in cases)
    _, views = shown(healthy._replace(findings=tuple(("n1", one) for one in found)))
    for view in views:
        for kind, cause in cases:
            assert kind in view and plain(step(kind, cause, gpus, owner=not cause)) in view


def test_every_kind_of_advice_shows_in_each_view(healthy, monkeypatch):
    every = [Advice(kind, Bottleneck(kind, 0.5, (Fact("gaps", 0.5),)), 6) for kind in ADVICE]
    monkeypatch.setattr(documents, "advise", lambda *_: every)
    for view in shown(healthy)[1]:
        for kind, row in ADVICE.items():
            assert plain(row.text) in view and plain(step(kind, None)) in view


@pytest.mark.parametrize(
    ("waiter", "suspect", "figure"),
    [
        ("gpt-waiting-1", "gpt-stalled-1", r"about \d+% of the time"),
        ("hang-spinning", "hang-asleep", r"work for [\d.]+ min"),
    ],
    ids=["stall", "hang"],
)
def test_a_stall_or_a_hang_is_told_once(waiter, suspect, figure):
    gpus = (play("gpt-healthy", 60) + play(part, 420) for part in (waiter, waiter, suspect))
    report, views = shown(summary_of(source(*gpus, every=6)))
    (advice,), (finding,) = report["advice"], report["findings"]
    assert (finding["advice"], finding["advice_number"]) == (advice["action"], 1)
    (said,) = re.findall(figure, advice["evidence"])
    assert said in finding["evidence"]
    for view in views:
        assert view.count("Next:") == view.count(plain(said)) == 1
        assert finding["kind"] in view


@pytest.mark.parametrize("memory", [0, 2**33], ids=["empty", "loaded"])
def test_unused_gpus_are_told_once(memory):
    unused = play(
        "gpt-healthy", 2400, utilization_ratio=0, power_watts=75, memory_used_bytes=memory
    )
    report, views = shown(summary_of(source(play("gpt-healthy", 2400), unused, every=49)))
    (advice,), (finding,) = report["advice"], report["findings"]
    assert (advice["kind"], finding["kind"]) == ("fewer_gpus", "idle_allocation")
    for view in views:
        assert view.count("Next:") == 1
        assert (plain("8.0 GiB on GPU 1") in view) == bool(memory)
        assert (plain(CAUSES["loaded"].step) in view) == bool(memory)


@pytest.mark.parametrize("all_nodes", [False, True])
def test_a_hang_points_to_other_nodes_only_if_some_were_not_compared(all_nodes):
    step = held_up_step("hang", None, Situation("", all_nodes=all_nodes))
    assert ("another node's" in step) != all_nodes

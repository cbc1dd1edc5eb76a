import copy
from functools import cache

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse_open
from prometheus_client.parser import text_string_to_metric_families as parse

from gpumond.daemon.config import Config
from gpumond.export.exposition import Exposition, Family
from gpumond.export.settings import GROUPS, MetricsSettings
from gpumond.model.evidence import StrayProcess, Strays
from gpumond.model.finding import Finding, Verdict
from tests.support.pipeline import Rig, Store


@cache
def started(scenario):
    return Rig(Config(demo=scenario))


def demo(scenario, **settings):
    """A store of its own over a shared snapshot, since a demo's past is slow to simulate."""
    rig = copy.copy(started(scenario))
    snapshot, config = rig.store.snapshot, Config(demo=scenario, **settings)
    rig.store = Store(snapshot, config, lambda: snapshot.frame.time)
    return rig


@given(st.text(min_size=1), st.floats(0, 1e18), st.booleans())
@example('x"} 0.0\nforged{a="%s %(b)d \\', 1.5, False)
def test_a_name_stays_a_label_when_only_the_numbers_change(name, value, openmetrics):
    exposition = Exposition()
    for number in 7, value:
        family = Family("jobs_total", "100% help", ("user",), [((name,), number)])
        text = exposition.render([family], openmetrics).decode()
    [found] = (parse_open if openmetrics else parse)(text)
    assert [(s.name, s.labels, s.value) for s in found.samples] == [
        ("jobs_total", {"user": name}, value)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "expected"),
    {
        "mixed": [("power_util_mismatch", "host_stall", [2])],
        "healthy": [],
        "mismatch": [("power_util_mismatch", "host_stall", [5])],
        "straggler": [("straggler", "more_work", [5])],
        "hang": [("hang", None, [5])],
        "waiting": [("waiting", None, [])],
    }.items(),
)
def test_the_demo_is_marked_and_has_its_finding_at_once(scenario, expected):
    rig = demo(scenario)
    assert rig.findings() == expected
    assert rig.value("gpumond_info", source="demo") == 1
    assert all(s.labels["uuid"].startswith("GPU-demo-") for s in rig.samples("gpumond_gpu_up"))
    suspects = [int(s.labels["gpu"]) for s in rig.samples("gpumond_finding", role="suspect")]
    assert suspects == [gpu for _, _, gpus in expected for gpu in gpus]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["shared", "faults"])
def test_both_formats_say_the_same_and_no_series_is_doubled(scenario):
    rig = demo(scenario, metrics=MetricsSettings(link_detail=True))
    plain, strict = (
        [(s.name, *sorted(s.labels.items())) for family in families for s in family.samples]
        for families in (parse(rig.text()), parse_open(rig.text(openmetrics=True)))
    )
    assert plain == strict and len(set(plain)) == len(plain)


def test_groups_and_names_can_be_left_out():
    settings = MetricsSettings(drop=frozenset(GROUPS), hide_users=True)
    rig = demo("shared", compat=frozenset({"dcgm", "jobstats"}), metrics=settings)
    ours = {s.name for s in rig.samples() if s.name.startswith("gpumond_")}
    assert not [name for name in ours if "nvlink" in name or "_mig_" in name or "window" in name]
    assert "gpumond_gpu_job_info" in ours
    for text in rig.text(), str(rig.store.status()):
        assert "demo1" not in text and "language" not in text


def test_hidden_names_stay_out_of_a_findings_evidence():
    rig = demo("healthy", metrics=MetricsSettings(hide_users=True))
    snapshot = rig.store.snapshot
    cards = (snapshot.frame.gpus[0].card,)
    evidence = Strays((StrayProcess(77, "secret.py", "demo9"),))
    stray = (Finding("stray_process", "warning", cards, cards, 0, 0, evidence, "no_job"),)
    usage = tuple(usage._replace(findings=stray) for usage in snapshot.usage)
    rig.store.snapshot = snapshot._replace(verdict=Verdict(findings=stray), usage=usage)
    assert rig.findings() == [("stray_process", "no_job", [0])]
    text = str(rig.store.status())
    assert "pid 77" in text and "demo9" not in text and "secret" not in text

"""What holds the files of deploy/ and systemd/ together."""

import argparse
import re
import runpy

import pytest

from gpumond.daemon import layers
from gpumond.daemon.config import Config
from tests.support.prometheus import DEPLOY, ROOT, load

ALERTS = [rule for group in load("prometheus/alerts.yml")["groups"] for rule in group["rules"]]
BLINDING = {
    *("PrivateDevices", "DevicePolicy", "DeviceAllow", "ProtectClock"),
    *("ProtectProc", "ProcSubset", "PrivateUsers", "DynamicUser", "PrivateNetwork"),
}


def test_the_committed_dashboards_are_current():
    files = runpy.run_path(str(DEPLOY / "grafana/generate.py"))["files"]()
    committed = {path: path.read_text() for path in (DEPLOY / "grafana/dashboards").iterdir()}
    assert committed == files, "run python deploy/grafana/generate.py"


@pytest.mark.parametrize("alert", ALERTS, ids=lambda alert: alert["alert"])
def test_an_alert_has_a_route_and_a_runbook(alert):
    assert alert["labels"]["severity"] in ("info", "warning", "critical")
    assert alert["labels"]["audience"] in ("operators", "job")
    runbook = alert["annotations"]["runbook"]
    if "{{ $labels.kind }}" in runbook:
        runbook = runbook.replace(
            "{{ $labels.kind }}", re.search(r'kind="(\w+)"', alert["expr"])[1]
        )
    base, page, anchor = re.fullmatch(r"({{.*}})(\w+\.md)#(\w+)", runbook, re.DOTALL).groups()
    assert "gpumond_docs" in base and ALERTS[0]["annotations"]["runbook"].startswith(base)
    assert ("command" in alert["annotations"]) == (alert["labels"]["audience"] == "job")
    headings = re.findall(r"^#+ `?(\w+)`?$", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    assert anchor in map(str.lower, headings)


def test_every_alert_has_a_case_that_fires_and_one_that_does_not():
    cases = {
        (check["alertname"], "exp_alerts" in check)
        for path in (DEPLOY / "prometheus/tests").iterdir()
        for test in load(path)["tests"]
        for check in test.get("alert_rule_test", ())
    }
    assert cases == {(alert["alert"], fires) for alert in ALERTS for fires in (True, False)}


def test_the_unit_is_unprivileged_but_not_blind():
    text = (ROOT / "systemd/gpumond.service").read_text()
    unit = dict(re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE))
    assert not unit.keys() & BLINDING
    assert (unit["Type"], unit["CapabilityBoundingSet"]) == ("notify", "")
    assert "AF_UNIX" in unit["RestrictAddressFamilies"]
    assert "nvidia-persistenced.service" in unit["After"]
    assert f"\nu {unit['User']} " in (ROOT / "systemd/gpumond.sysusers").read_text()


def test_the_example_configuration_holds_with_every_setting_switched_on(tmp_path):
    example, opened = ROOT / "systemd/config.toml", tmp_path / "config.toml"
    opened.write_text(re.sub(r"^#(?=\w)", "", example.read_text(), flags=re.MULTILINE))
    shipped, full = (layers.load(Config, argparse.Namespace(config=p)) for p in (example, opened))
    assert shipped.web.listen_address == ":9466"
    assert (shipped.compat, full.compat) == (set(), {"dcgm", "jobstats"})

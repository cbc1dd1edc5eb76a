"""`gpumond rules`, and the shipped rules that it writes."""

import re

import pytest

from gpumond.cli.main import main
from tests.support.prometheus import DEPLOY

SHIPPED = DEPLOY / "prometheus/recording.yml"


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    path = tmp_path / "config.toml"
    monkeypatch.setattr("gpumond.cli.prometheus.options.SITE_CONFIG", str(path))
    return path


def test_the_shipped_rules_are_current(capsys):
    assert main(["rules"]) == 0
    hint = "run gpumond rules --config /dev/null > deploy/prometheus/recording.yml"
    assert capsys.readouterr().out == SHIPPED.read_text(), hint


def test_the_template_has_no_threshold_of_its_own():
    assert not re.findall(r"\d\.\d+", SHIPPED.with_suffix(".yml.j2").read_text())


def test_the_sites_file_and_flags_set_the_numbers(site, capsys):
    site.write_text("[detect]\nwaiting-share = 0.5\npeer-spread = 0.4\n")
    assert main(["rules", "--detect.peer-spread=0.1"]) == 0
    rules = capsys.readouterr().out
    assert "job_gpu:gpumond_behind:ratio >= 0.5\n" in rules
    assert "job_gpu:gpumond_behind:ratio >= 0.25\n" in rules
    assert 'job_gpu:gpumond_waiter:ratio{of="power"} > 1.1\n' in rules


def test_a_bad_threshold_prints_no_rules(capsys):
    assert main(["rules", "--detect.waiting-share=2"]) == 2
    out, err = capsys.readouterr()
    assert not out and "--detect.waiting-share" in err

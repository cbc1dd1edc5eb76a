"""The dashboards' queries on made-up series. test_fleet.py runs them all on demo nodes."""

import json
import re
import subprocess

import pytest
import yaml

from tests.support.prometheus import DEPLOY

pytestmark = pytest.mark.system
VARIABLES = {"cluster": "c", "node": "n1", "job": "7", "instance": ".*", "__range": "10m"}
NODE = 'cluster="c",instance="n1:9466",job="gpumond"'
WAITS = 'kind="waiting",job_id="7",role="affected",severity="warning"'


@pytest.mark.parametrize("board", ["fleet", "node", "job"])
def test_a_finding_with_no_suspect_is_listed_with_all_its_gpus(tmp_path, board):
    panels = json.loads((DEPLOY / f"grafana/dashboards/{board}.json").read_text())["panels"]
    [[target]] = (panel["targets"] for panel in panels if panel["title"] == "Findings")
    expr = re.sub(r"\$(\w+)", lambda match: VARIABLES[match[1]], target["expr"])
    series = [
        f'{name}{{{NODE},node="n1"}}' for name in ("gpumond_info", "node:gpumond_active:info")
    ]
    series += (
        f'gpumond_finding_start_timestamp_seconds{{{NODE},{WAITS},gpu="{gpu}",cause="turns"}}'
        for gpu in (0, 1)
    )
    check = {
        "expr": f"count by (node, kind, cause) ({expr})",
        "eval_time": "5m",
        "exp_samples": [{"labels": '{node="n1",kind="waiting",cause="turns"}', "value": 2}],
    }
    inputs = [{"series": each, "values": "1x10"} for each in series]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    (path := tmp_path / "case.yml").write_text(yaml.safe_dump({"tests": [case]}))
    done = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

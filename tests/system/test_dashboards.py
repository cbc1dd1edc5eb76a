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
READ = {  # of each GPU or port
    "gpu_xid_errors_total": [2],
    "gpu_ecc_uncorrected_errors_total": [3, 0],
    "gpu_ecc_corrected_errors_total": [4, 0],
    "gpu_remapped_uncorrectable_rows_total": [5, 0],
    "gpu_remapped_correctable_rows_total": [6, 0],
    "gpu_row_remap_pending": [1, 0],
    "gpu_row_remap_failed": [1, 1, 0],
    "port_fault": [1],
    "port_recent_downs": [7, 0],
    "port_recent_errors": [8, 0],
    "port_up": [0, 1, 1],
    "port_speed_bytes_per_second": [50],
}
OF_FAULTS = {  # the values of each query's lines
    "XIDs": [[2]],
    "ECC errors": [[3], [4]],
    "Remapped rows": [[5], [6], [1], [1, 1]],
    "Port faults": [[1]],
    "Port downs": [[7]],
    "Port errors": [[8]],
    "Ports": [[2], [1]],
    "Ports up": [[0, 1, 1]],
    "Port speed": [[400]],
}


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
    hold(tmp_path, dict.fromkeys(series, 1), [check])


@pytest.mark.parametrize("board", ["fleet", "node", "job"])
def test_faults_are_charted_and_healthy_parts_are_not(tmp_path, board):
    panels = json.loads((DEPLOY / f"grafana/dashboards/{board}.json").read_text())["panels"]
    charted = {one["title"]: one["targets"] for one in panels if one["title"] in OF_FAULTS}
    assert {"XIDs", "ECC errors", "Remapped rows", "Port faults", "Port downs"} <= charted.keys()
    series = {f'gpumond_info{{{NODE},node="n1"}}': 1}
    for name, values in READ.items():
        part = "port" if name.startswith("port") else "gpu"
        series |= {f'gpumond_{name}{{{NODE},{part}="{n}"}}': v for n, v in enumerate(values)}
    checks = [
        {
            "expr": "{}({})".format(
                how, re.sub(r"\$(\w+)", lambda m: VARIABLES[m[1]], target["expr"])
            ),
            "eval_time": "5m",
            "exp_samples": [{"labels": "{}", "value": value}],
        }
        for title, targets in charted.items()
        for target, lines in zip(targets, OF_FAULTS[title], strict=True)
        for how, value in (("count", len(lines)), ("sum", sum(lines)))
    ]
    hold(tmp_path, series, checks)


def hold(tmp_path, series, checks):
    inputs = [{"series": each, "values": f"{value}x10"} for each, value in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (path := tmp_path / "case.yml").write_text(yaml.safe_dump({"tests": [case]}))
    done = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

"""The rules under promtool."""

import subprocess

import pytest
import yaml

from tests.support.prometheus import DEPLOY

pytestmark = pytest.mark.system

# Utilization, watts of 700, and memory activity. These are means from tests/data/h200.
WORKS = 0.98, 572, 0.55
WAITS, WAITS_LONG, SPINS = (0.99, 362, 0.29), (1, 247, 0.13), (1, 132, 0)
STALLS, STALLS_LONG, SLEEPS = (0.49, 359, 0.29), (0.24, 244, 0.14), (0, 124, 0)
# And these are made up.
THRIFTY, HUNGRY_WAITER, LAST_STAGE = (0.98, 490, 0.55), (1, 500, 0.29), (0.64, 620, 0.55)


def promtool(*words):
    done = subprocess.run(["promtool", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_configuration_is_valid():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_the_shipped_cases():
    promtool("test", "rules", *(DEPLOY / "prometheus/tests").glob("*.yml"))


def series(nodes, memory=True):
    """Job 7 for 20 minutes. A GPU is a part, or a list of parts, one for each 15 s."""
    for node, gpus in nodes.items():
        yield f'gpumond_info{{instance="{node}",node="{node}"}}', "1x80"
        for index, parts in enumerate(gpus):
            labels = f'instance="{node}",gpu="{index}",uuid="{node}{index}"'
            yield f'gpumond_gpu_job_info{{{labels},job_id="7"}}', "1x80"
            yield f"gpumond_gpu_power_limit_watts{{{labels}}}", "700x80"
            names = ["utilization_ratio", "power_watts", "memory_activity_ratio"][: 2 + memory]
            course = parts if isinstance(parts, list) else [parts] * 81
            for column, name in enumerate(names):
                yield f"gpumond_gpu_{name}{{{labels}}}", " ".join(str(p[column]) for p in course)


def expect(folder, inputs, expr, labels):
    check = {
        "expr": expr,
        "eval_time": "20m",
        "exp_samples": [{"labels": text, "value": 1} for text in labels],
    }
    case = {
        "interval": "15s",
        "input_series": [{"series": name, "values": values} for name, values in inputs],
        "promql_expr_test": [check],
    }
    files = [str(DEPLOY / f"prometheus/{name}.yml") for name in ("recording", "alerts")]
    path = folder / "case.yml"
    path.write_text(
        yaml.safe_dump({"rule_files": files, "evaluation_interval": "30s", "tests": [case]})
    )
    promtool("test", "rules", path)


@pytest.mark.parametrize(
    ("nodes", "suspects"),
    [
        ({"a": [WAITS] * 4, "b": [WAITS, WORKS, WAITS, WAITS]}, ["b1"]),
        ({"a": [WAITS] * 4, "b": [WAITS, WAITS, STALLS, WAITS]}, ["b2"]),
        ({"a": [WAITS] * 2, "b": [WORKS] * 2}, ["b0", "b1"]),
        ({"a": [WAITS_LONG] * 2, "b": [STALLS_LONG] * 2}, ["b0", "b1"]),
        ({"a": [WAITS], "b": [WAITS], "c": [WORKS]}, ["c0"]),
        ({"a": [STALLS], "b": [WAITS]}, ["a0"]),
        ({"a": [SPINS], "b": [SLEEPS], "c": [SPINS]}, ["b0"]),
        ({"a": [WORKS, THRIFTY], "b": [THRIFTY, THRIFTY]}, []),
        ({"a": [WAITS], "b": [WAITS]}, []),
        ({"a": [STALLS], "b": [STALLS]}, []),
        ({"a": [WORKS], "b": [SLEEPS]}, []),
        ({"a": [WAITS], "b": [SLEEPS]}, []),
        ({"a": [WORKS], "b": [LAST_STAGE]}, []),
        ({"a": [WORKS] * 2, "b": [WORKS, WAITS]}, []),
        ({"a": [WAITS], "b": [HUNGRY_WAITER]}, []),
    ],
    ids=[
        "a straggler",
        "a stalled GPU",
        "a whole node has more work",
        "a whole node stalls",
        "one GPU a node, more work",
        "one GPU a node, stalled",
        "one GPU a node, asleep",
        "healthy silicon varies",
        "all are alike",
        "all starve alike",
        "a replica has finished",
        "a replica has finished beside light work",
        "pipeline stages",
        "one GPU has less to do",
        "more power but no more memory traffic",
    ],
)
def test_whom_a_job_waits_for(tmp_path, nodes, suspects):
    expr = "group by (uuid) (job_gpu:gpumond_suspect:info)"
    expect(tmp_path, series(nodes), expr, [f'{{uuid="{uuid}"}}' for uuid in suspects])


def test_the_nodes_own_mean_beats_unlucky_samples(tmp_path):
    mean = 'gpumond_gpu_utilization_window_ratio{instance="b",gpu="0",uuid="b0",stat="mean"}'
    inputs = [*series({"a": [WAITS], "b": [(0.9, *STALLS[1:])]}), (mean, "0.49x80")]
    expect(tmp_path, inputs, "group by (uuid) (job_gpu:gpumond_suspect:info)", ['{uuid="b0"}'])


EVER_FIRED = 'group by (node) (count_over_time(ALERTS{alertstate="firing",audience="job"}[20m]))'


@pytest.mark.parametrize(("minutes", "alerts"), [(2, []), (6, ['{node="b"}'])])
def test_only_a_long_pause_raises_an_alert(tmp_path, minutes, alerts):
    def pausing(part):
        return ([WORKS] * 20 + [part] * 4 * minutes + [WORKS] * 81)[:81]

    nodes = {"a": [pausing(SPINS)], "b": [pausing(SLEEPS)]}
    expect(tmp_path, series(nodes, memory=False), EVER_FIRED, alerts)

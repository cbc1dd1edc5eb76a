"""Demo nodes, Prometheus and Alertmanager, from a reading to a notice."""

import contextlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import yaml

from tests.support.daemon import Daemon, wait_for
from tests.support.prometheus import DEPLOY, load, prometheus, running

pytestmark = pytest.mark.system

CLUSTERS = {  # each has its own job 4242
    "one": {"n1": "waiting", "n2": "waiting", "n3": "straggler", "n4": "waiting"},
    "two": {"m1": "waiting", "m2": "slow"},
    "shared": {"s1": "shared"},
    "broken": {"f1": "faults"},
}
PANELS = [
    pytest.param(board, panel, id=f"{board['uid']}: {panel['title']}")
    for path in sorted((DEPLOY / "grafana/dashboards").iterdir())
    for board in [json.loads(path.read_text())]
    for panel in board["panels"]
]


@contextlib.contextmanager
def webhook(notices):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            notices.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def alertmanager(folder, hook):
    config = load("alertmanager/alertmanager.yml")
    for route in config["route"], *config["route"]["routes"]:
        route |= {"group_wait": "2s", "group_interval": "2s"}
    path = folder / "alertmanager.yml"
    path.write_text(yaml.safe_dump(config).replace("127.0.0.1:5001", hook))
    flags = f"--config.file={path}", f"--storage.path={folder}/state", "--cluster.listen-address="
    return running("alertmanager", folder, *flags)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder, notices, targets = tmp_path_factory.mktemp("fleet"), [], []
    with contextlib.ExitStack() as stack:
        for cluster, nodes in CLUSTERS.items():
            for name, scenario in nodes.items():
                flags = "--demo", scenario, "--node-name", name, "--compat", "dcgm,jobstats"
                daemon = stack.enter_context(Daemon(folder / name, *flags))
                targets.append({"targets": [daemon.address], "labels": {"cluster": cluster}})
        manager = stack.enter_context(alertmanager(folder, stack.enter_context(webhook(notices))))
        server = stack.enter_context(prometheus(folder, targets, manager))

        def delivered(cluster, receiver):
            return [
                notice["alerts"]
                for notice in notices
                if (notice["groupLabels"]["cluster"], notice["receiver"]) == (cluster, receiver)
            ]

        wait_for(
            lambda: all(delivered(name, "job-owners") for name in ("one", "two", "shared")), 300
        )
        yield SimpleNamespace(prometheus=server, delivered=delivered)


def test_one_notice_names_the_straggler_among_four_nodes(fleet):
    [[alert]] = fleet.delivered("one", "job-owners")
    assert alert["annotations"]["summary"] == "Job 4242 waits for GPU 5 of n3"
    assert alert["labels"].items() >= {"node": "n3", "gpu": "5", "job_id": "4242"}.items()
    assert not fleet.delivered("one", "operators")


def test_a_slow_node_is_named_though_no_node_sees_it(fleet):
    [[alert]] = fleet.delivered("two", "job-owners")
    assert alert["annotations"]["summary"] == "Job 4242 waits for GPU 0 1 2 3 4 5 6 7 of m2"
    assert not fleet.prometheus.query('gpumond_finding{cluster="two",role="suspect"}')


def test_a_lost_gpu_goes_to_the_operators(fleet):
    def summaries():
        notices = fleet.delivered("broken", "operators")
        return [alert["annotations"]["summary"] for alerts in notices for alert in alerts]

    wait_for(lambda: "gpu_fault on GPU 7 of f1, in no job" in summaries(), 120)


def test_every_rule_evaluates_and_waste_is_counted(fleet):
    rules = fleet.prometheus.rules()
    assert rules and [rule for rule in rules if rule["health"] != "ok"] == []
    for name in "job", "user", "account":
        for what in "gpu_hours", "energy_joules":
            assert fleet.prometheus.query(f"{name}:gpumond_wasted_{what}:increase1h > 0")


def filled(expr, values):
    return re.sub(r"\$(\w+)", lambda match: values[match[1]], expr)


def choices(server, variable, values):
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    return {labels[label] for labels, _ in server.query(filled(series, values))}


@pytest.mark.parametrize(("board", "panel"), PANELS)
@pytest.mark.parametrize(("cluster", "node"), [("one", "n3"), ("shared", "s1")])
def test_every_panel_has_an_answer(fleet, board, panel, cluster, node):
    server, now = fleet.prometheus, time.time()
    values = {"cluster": cluster, "node": node, "job": "4242"}
    values |= {"__range": "1h", "__rate_interval": "1m"}
    for variable in board["templating"]["list"][1:]:
        offered = choices(server, variable, values)
        assert set(values.setdefault(variable["name"], "|".join(offered)).split("|")) <= offered
    for target in panel["targets"]:
        expr = filled(target["expr"], values)
        assert server.query(expr), expr
        assert server.api("query_range", query=expr, start=now - 60, end=now + 2, step=2)["result"]


def test_each_of_two_jobs_on_a_gpu_gets_its_readings(fleet):
    _, panel = next(p.values for p in PANELS if p.id == "gpumond-job: Power")
    for job in "4243", "4244":
        values = {"cluster": "shared", "job": job, "instance": ".*"}
        [(labels, _)] = fleet.prometheus.query(filled(panel["targets"][0]["expr"], values))
        assert (labels["node"], labels["gpu"]) == ("s1", "4")


@pytest.mark.parametrize(
    "name",
    [
        *("DEV_GPU_TEMP", "DEV_POWER_USAGE", "DEV_SM_CLOCK", "DEV_GPU_UTIL", "DEV_FB_USED"),
        *("PROF_PIPE_TENSOR_ACTIVE", "DEV_TOTAL_ENERGY_CONSUMPTION"),
    ],
)
def test_what_dashboard_12239_asks_for(fleet, name):
    expr = f'DCGM_FI_{name}{{cluster="one",instance=~".+",gpu=~"5",hpc_job="4242"}}'
    assert {labels["Hostname"] for labels, _ in fleet.prometheus.query(expr)} == {*CLUSTERS["one"]}


@pytest.mark.parametrize("name", ["duty_cycle", "memory_used_bytes", "memory_total_bytes"])
def test_what_jobstats_asks_for(fleet, name):
    by_label = f"nvidia_gpu_{name}{{cluster='shared',jobid='4242'}}"
    by_join = f"(nvidia_gpu_{name}{{cluster='shared'}} and nvidia_gpu_jobId == 4242)"
    for expr in f"max_over_time({by_label}[60s])", f"max_over_time({by_join}[60s:])":
        assert len({labels["minor_number"] for labels, _ in fleet.prometheus.query(expr)}) == 4

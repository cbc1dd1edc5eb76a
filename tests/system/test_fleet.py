"""Demo nodes, Prometheus and Alertmanager, from a reading to a notice."""

import contextlib
import json
import re
import threading
import time
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit
from urllib.request import Request

import pytest
import yaml

from gpumond.cli.main import main
from tests.support.daemon import Daemon, wait_for
from tests.support.mail import mail_server
from tests.support.prometheus import DEPLOY, fetch, load, prometheus, running
from tests.system.test_dashboards import OF_FAULTS

pytestmark = pytest.mark.system

CLUSTERS = {  # each has its own job 4242
    "one": {"n1": "waiting", "n2": "waiting", "n3": "straggler", "n4": "waiting"},
    "two": {"m1": "waiting", "m2": "slow"},
    "shared": {"s1": "shared"},
    "broken": {"f1": "faults"},
    "hidden": {"h1": "hang"},
}
PANELS = [
    pytest.param(board, panel, id=f"{board['uid']}: {panel['title']}")
    for path in sorted((DEPLOY / "grafana/dashboards").iterdir())
    for board in [json.loads(path.read_text())]
    for panel in board["panels"]
    if panel["title"] not in (*OF_FAULTS, "Pods")  # these nodes have no faults, ports or pods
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


def alertmanager(folder, hook, smarthost, hurry=True):
    config = load("alertmanager/alertmanager.yml")
    for route in (config["route"], *config["route"]["routes"]) if hurry else ():
        route |= {"group_wait": "2s", "group_interval": "2s"}
    path = folder / "alertmanager.yml"
    text = yaml.safe_dump(config)
    path.write_text(text.replace("127.0.0.1:5001", hook).replace("127.0.0.1:5025", smarthost))
    flags = f"--config.file={path}", f"--storage.path={folder}/state", "--cluster.listen-address="
    return running("alertmanager", folder, *flags)


@pytest.mark.parametrize("owner", [{"user": "ada", "account": "physics"}, {}])
@pytest.mark.parametrize("job", [{"job_id": "7"}, {"job_id": "pid-7", "node": "n1"}])
def test_the_shipped_route_sends_a_hang_and_a_fault_after_another_alert(tmp_path, job, owner):
    """With the shipped timers: an alert that shared the first one's group would wait 30 minutes."""
    notices, mails = [], []
    alerts = {"GpuJobWaits": "warning", "GpuJobHung": "critical", "GpuJobHitByFault": "critical"}
    with (
        webhook(notices) as hook,
        mail_server(mails) as smarthost,
        alertmanager(tmp_path, hook, smarthost, hurry=False) as address,
    ):
        for number, (name, severity) in enumerate(alerts.items(), 1):
            # The first is dated back, so that its group's wait is over.
            start = datetime.now(timezone.utc) - timedelta(minutes=2 * (number == 1))
            labels = {"alertname": name, "severity": severity, "audience": "job", **job, **owner}
            alert = {"labels": labels, "annotations": {"summary": name}}
            body = json.dumps([alert | {"startsAt": start.isoformat()}]).encode()
            headers = {"Content-Type": "application/json"}
            fetch(Request(f"http://{address}/api/v2/alerts", body, headers))
            wait_for(lambda n=number: (len(notices), len(mails)) == (n, n * bool(owner)), 25)
    assert [notice["commonLabels"]["alertname"] for notice in notices] == list(alerts)
    assert {one["receiver"] for one in notices} == {"job-owners" if owner else "owner-unknown"}
    sent = [(["ada@example.org"], name) for name in alerts if owner]
    assert [(to, mail["Subject"]) for to, mail in mails] == sent


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder, notices, targets = tmp_path_factory.mktemp("fleet"), [], []
    mails, daemons = [], {}
    with contextlib.ExitStack() as stack:
        for cluster, nodes in CLUSTERS.items():
            for name, scenario in nodes.items():
                flags = "--demo", scenario, "--node-name", name, "--compat", "dcgm,jobstats"
                flags += ("--metrics.hide-users",) * (cluster == "hidden")
                daemon = daemons[name] = stack.enter_context(Daemon(folder / name, *flags))
                targets.append({"targets": [daemon.address], "labels": {"cluster": cluster}})
        hook, smarthost = map(stack.enter_context, (webhook(notices), mail_server(mails)))
        manager = stack.enter_context(alertmanager(folder, hook, smarthost))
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
        yield SimpleNamespace(prometheus=server, delivered=delivered, mails=mails, daemons=daemons)


def test_one_notice_names_the_straggler_among_four_nodes(fleet):
    [[alert]] = fleet.delivered("one", "job-owners")
    assert alert["annotations"]["summary"] == "Job 4242 waits for GPU 5 of n3: more_work in rank 5"
    assert (alert["labels"]["user"], alert["labels"]["account"]) == ("demo1", "language")
    assert alert["labels"]["partition"]
    assert alert["labels"].items() >= {"node": "n3", "gpu": "5", "job_id": "4242"}.items()
    assert not fleet.delivered("one", "operators")


def test_a_slow_node_is_named_though_no_node_sees_it(fleet):
    [[alert]] = fleet.delivered("two", "job-owners")
    assert (
        alert["annotations"]["summary"] == "Job 4242 waits for GPU 0 1 2 3 4 5 6 7 of m2: more_work"
    )
    assert not fleet.prometheus.query('gpumond_finding{cluster="two",role="suspect"}')


def test_a_lost_gpu_goes_to_the_operators(fleet):
    def summaries():
        notices = fleet.delivered("broken", "operators")
        return [alert["annotations"]["summary"] for alerts in notices for alert in alerts]

    wait_for(lambda: "gpu_fault on GPU 7 of f1, in no job: lost" in summaries(), 120)
    wait_for(lambda: any("XID 48" in text for text in summaries() if "GPU 6 of f1" in text), 120)
    [(labels, _)] = fleet.prometheus.query('gpumond_gpu_info{cluster="broken",gpu="7"}')
    assert f"PCI address: {labels['pci_bus_id']}." in str(fleet.delivered("broken", "operators"))


def test_fleet_lists_the_cards_that_the_daemon_reports(fleet, capsys):
    def listed():
        flags = "--json", "--since=10m", "--cluster=broken"
        assert main(["fleet", *flags, f"--prometheus.url={fleet.prometheus.url}"]) == 0
        cards = {card["index"]: card for card in json.loads(capsys.readouterr().out)["cards"]}
        return {6, 7} <= cards.keys() and cards

    cards = wait_for(listed, 120)
    assert (cards[6]["xids"], cards[7]["findings"]) == ([{"xid": 48, "count": 1}], ["lost"])


def test_the_owner_gets_one_mail_with_the_cause_the_command_and_the_runbook(fleet):
    def about_s1():
        return [(to, mail) for to, mail in fleet.mails if " of s1" in mail["Subject"]]

    wait_for(about_s1)
    [(recipients, mail)] = about_s1()
    assert recipients == ["demo1@example.org"]
    assert mail["Subject"] == "Job 4242 waits for GPU 2 of s1: host_stall in rank 2 (storage)"
    text = mail.get_body(["plain"]).get_content()
    assert "gpumond job 4242 --cluster shared" in text
    link = urlsplit(re.search(r"http://\S+", text)[0])
    assert link.fragment == "gpuholdsupjob"
    assert "### `GpuHoldsUpJob`" in fetch(fleet.prometheus.url + link.path)


def test_a_hidden_users_hang_is_still_told(fleet):
    wait_for(lambda: fleet.delivered("hidden", "owner-unknown"), 120)
    [[alert]] = fleet.delivered("hidden", "owner-unknown")
    assert alert["annotations"]["command"] == "gpumond why 4242"
    assert not alert["labels"].keys() & {"user", "account"}
    assert not fleet.prometheus.query('{cluster="hidden",rank!=""} or {cluster="hidden",user!=""}')
    assert not [mail for _, mail in fleet.mails if "h1" in mail["Subject"]]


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


def test_the_dashboard_of_a_job_that_is_gone_keeps_its_findings(fleet):
    """Last, since it stops a node."""
    server = fleet.prometheus
    fleet.daemons["s1"].process.terminate()
    wait_for(lambda: not server.query('{cluster="shared",__name__=~".*gpumond_(finding:)?info"}'))
    values = {"cluster": "shared", "job": "4242", "instance": ".*", "__range": "1h"}
    answers = {
        panel["title"]: server.query(filled(target["expr"], values))
        for board, panel in (one.values for one in PANELS)
        for target in panel["targets"]
        if board["uid"] == "gpumond-job" and target["instant"]
    }
    assert all(answers.values()), answers
    shown = [[of.get(k) for k in ("node", "gpu", "cause")] for of, _ in answers["Findings"]]
    assert shown and all(row == ["s1", "2", "host_stall"] for row in shown)

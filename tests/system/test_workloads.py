"""A Kubernetes workload on two nodes, in a real Prometheus that finds the daemons as pods."""

import contextlib
import json
import time

import pytest

from gpumond.cli.main import main
from tests.support import backfill, workloads
from tests.support.backfill import Finding, Job, Node, Series
from tests.support.daemon import Daemon, wait_for
from tests.support.prometheus import DEPLOY, prometheus
from tests.system.test_fleet import alertmanager, filled, webhook

pytestmark = pytest.mark.system
JOB = "pid-language/train"
NODES = {"n1": ("slow", "waiting"), "n2": ("slow", "straggler"), "h1": ("hung", "hang")}


@pytest.fixture
def run(capsys):
    def run(url, *words):
        assert main([*map(str, words), f"--prometheus.url={url}"]) == 0
        return capsys.readouterr().out

    return run


def discovered(name):
    return {"namespace": "monitoring", "pod": f"gpumond-{name}", "container": "gpumond"}


def test_from_two_nodes_to_a_notice_a_report_and_the_dashboards(tmp_path, run):
    notices, targets = [], []
    with contextlib.ExitStack() as stack:
        for name, (cluster, scenario) in NODES.items():
            flags = "--demo", scenario, "--node-name", name
            daemon = stack.enter_context(Daemon(tmp_path / name, *flags, command=workloads.COMMAND))
            labels = {"cluster": cluster, **discovered(name)}
            targets.append({"targets": [daemon.address], "labels": labels})
        hook = stack.enter_context(webhook(notices))
        manager = stack.enter_context(alertmanager(tmp_path, hook, "127.0.0.1:1"))
        server = stack.enter_context(prometheus(tmp_path, targets, manager))

        def sent(name):
            found = (one for one in notices if one["commonLabels"].get("alertname") == name)
            notice = next(found, None)
            return notice and (notice["receiver"], *notice["alerts"])

        for name, command, summary in (
            (
                "GpuHoldsUpJob",
                f"gpumond job {JOB} --cluster slow",
                "waits for GPU 5 of n2, in pod train-n2-5: more_work in rank 5",
            ),
            (
                "GpuJobHung",
                f"gpumond why {JOB}",
                "hangs on all its GPUs; look first at GPU 5 of h1, in pod train-h1-5: stopped in "
                "rank 5",
            ),
        ):
            receiver, alert = wait_for(lambda name=name: sent(name), 120)
            assert (receiver, alert["labels"]["namespace"]) == ("namespaces", "pid-language")
            assert alert["annotations"]["summary"] == f"Job {JOB} {summary}"
            assert alert["annotations"]["command"] == command
        assert [rule for rule in server.rules() if rule["health"] != "ok"] == []
        assert [n for _, n in server.query('job:gpumond_nodes:count{cluster="slow"}')] == [2]

        text = run(server.url, "job", JOB, "--cluster=slow", "--html", tmp_path / "job.html")
        for shown in text, (tmp_path / "job.html").read_text():
            assert "GPU 5 on n2 holds the rest up" in shown and "namespace pid-language" in shown
            assert "pod pid-language/train-n2-5" in shown and "Prometheus has no" not in shown
        text = run(server.url, "reclaim", "--cluster=hung", "--records", tmp_path / "records")
        assert f"job {JOB}: left alone, as reclaim does not handle Kubernetes workloads" in text

        values = {"cluster": "slow", "node": "n2", "job": JOB, "instance": ".*"}
        values |= {"__range": "1h", "__rate_interval": "1m"}
        answers = {
            (path.stem, panel["title"]): server.query(filled(target["expr"], values))
            for path in (DEPLOY / "grafana/dashboards").iterdir()
            for panel in json.loads(path.read_text())["panels"]
            for target in panel["targets"]
        }
    pods = {f"train-{node}-{gpu}" for node in ("n1", "n2") for gpu in range(8)}
    for board in "job", "node":
        assert {labels["pod"] for labels, _ in answers[board, "Pods"]} == pods
    assert len(answers["job", "Power"]) == len(answers["job", "Waiting"]) == 16
    [(labels, _)] = answers["fleet", "Waste by account or namespace"]
    assert labels == {"account": "pid-language"}


@pytest.mark.parametrize("new_address", [True, False])
def test_job_and_fleet_count_once_when_the_daemons_pods_are_made_again(tmp_path, run, new_address):
    t = int(time.time()) // 60 * 60 - 7200
    away = ((t + 2400, t + 2580),)
    clock = {"flops_ratio": lambda time: 0.9 if time < t + 2400 else 0.1}
    a, b = Node("a", 2, down=away, gauges=clock), Node("b", 2, down=away)
    late = Finding("straggler", [(b, 1)], cause="more_work")
    job = Job(JOB, t, t + 3000, [a, b], "", "pid-language", findings=[late], partition="")

    def by_pod(series):
        if series.name == "gpumond_gpu_job_info":
            pod = {"exported_namespace": "pid-language", "exported_pod": f"p{series.labels['gpu']}"}
            yield from by_pod(Series("gpumond_gpu_pod_info", series.labels | pod, *series[2:]))
        for new in False, True:
            labels = series.labels | discovered(new)
            labels["instance"] += "0" * (new and new_address)
            points = [p for p in zip(*series[2:], strict=True) if (p[0] >= t + 2400) == new]
            if points:
                yield Series(series.name, labels, *zip(*points, strict=True))

    history = backfill.history([a, b], [job], t - 600, t + 3600, interval=30)
    with backfill.prometheus(tmp_path, [one for each in history for one in by_pod(each)]) as url:
        report = json.loads(run(url, "job", JOB, "--json"))
        fleet = json.loads(run(url, "fleet", "--since=3h", "--json"))
        text = run(url, "fleet", "--since=3h")
    assert report["nodes"] == ["a", "b"] and not report["job"]["other_runs"]
    [finding] = report["findings"]
    assert (finding["node"], finding["pods"]) == ("b", ["pid-language/p1"])
    assert report["gpus"][0]["flops_ratio"] == pytest.approx(0.78, abs=0.01)
    for total in report["total"], fleet["total"]:
        assert total["working_seconds"] == pytest.approx(0.7 * 4 * 3000, rel=0.01)
    assert (fleet["nodes"], fleet["capacity"]["gpus"], fleet["total"]["jobs"]) == (2, 4, 1)
    assert [row["account"] for row in fleet["accounts"]] == ["pid-language"]
    assert "GPU-hours by namespace" in text and "by user" not in text and "no user's" not in text

"""`gpumond job` against a real Prometheus and a real VictoriaMetrics."""

import contextlib
import json
import subprocess
import time

import bcrypt
import pytest

from tests.support import backfill
from tests.support.backfill import Job, Node
from tests.support.daemon import Daemon, free_port, gpumond, wait_for
from tests.support.prometheus import Prometheus, fetch, prometheus
from tests.support.web import certify

pytestmark = pytest.mark.system
STATES = "working", "waiting", "idle"


def report(url, *words):
    done = gpumond("job", *words, "--prometheus.url", url, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_four_stopped_nodes_with_a_straggler(tmp_path):
    with contextlib.ExitStack() as servers, contextlib.ExitStack() as running:
        nodes = [
            running.enter_context(
                Daemon(tmp_path / f"n{n}", "--demo", demo, "--node-name", f"n{n}")
            )
            for n, demo in enumerate(["waiting", "waiting", "straggler", "waiting"])
        ]
        targets = [{"targets": [node.address for node in nodes]}]
        server = servers.enter_context(prometheus(tmp_path, targets))
        scrapes = {"job_name": "gpumond", "scrape_interval": "2s", "static_configs": targets}
        (tmp_path / "vm.yml").write_text(json.dumps({"scrape_configs": [scrapes]}))
        flag = f"-promscrape.config={tmp_path}/vm.yml"
        victoria = servers.enter_context(backfill.victoria_metrics(tmp_path, [], flag))
        wait_for(lambda: len(server.query("count_over_time(gpumond_info[1m]) > 2")) == 4, 90)
        own = {
            f"{s}_seconds": sum(n.value(f"gpumond_job_gpu_{s}_seconds_total") for n in nodes)
            for s in STATES
        }
        own["energy_joules"] = sum(n.value("gpumond_job_energy_joules_total") for n in nodes)
        running.close()
        fetch(f"{victoria}/internal/force_flush")
        wait_for(lambda: Prometheus(victoria.removeprefix("http://")).api("labels"))
        for url in server.url, victoria:
            found = report(url, "4242", "--html", tmp_path / "job.html")
            assert found["verdict"]["text"] == "GPU 5 on n2 holds the rest up"
            [finding] = found["findings"]
            assert (finding["node"], finding["suspects"], finding["cause"]) == (
                "n2",
                [5],
                "more_work",
            )
            assert {key: found["total"][key] for key in own} == pytest.approx(own, rel=0.02)
            assert found["simulated"] and found["job"]["cpus"] == 4 * 96


@pytest.mark.parametrize("server", [backfill.prometheus, backfill.victoria_metrics])
def test_runs_gaps_and_resets(tmp_path, server):
    t = int(time.time()) - 40_000
    a, b = Node("a", 2), Node("b", 2, down=((t + 21_000, t + 22_000),))
    lost, far = Node("c", 2, down=((t + 31_000, t + 50_000),)), Node("a", 2, "far")
    jobs = [
        Job("1", t, t + 90, [a]),
        Job("2", t + 1000, t + 2000, [a]),
        Job("2", t + 2200, t + 4200, [a]),
        Job("2", t + 500, t + 900, [far]),
        Job("3", t + 5000, t + 9000, [a], resets=(t + 7000,), alias="4_0"),
        Job("5", t + 20_000, t + 24_000, [a, b]),
        Job("6", t + 30_000, t + 34_000, [a, lost]),
    ]
    series = list(backfill.history([a, b, lost, far], jobs, t - 60, t + 35_000, interval=30))
    with server(tmp_path, series) as url:
        for words, gpu_seconds in {
            "1": 180,
            "2": 4000,
            "2 --run 1": 2000,
            "2 --cluster far": 800,
            "4_0": 8000,
            "5": 16_000,
        }.items():
            total = report(url, *words.split())["total"]
            assert total["working_seconds"] == pytest.approx(0.7 * gpu_seconds, rel=0.02), words
        found = report(url, "6")
        assert found["total"]["unknown_seconds"] == pytest.approx(6000, rel=0.02)
        assert found["unchecked"][0].startswith("On c: the scrapes stopped")
        done = gpumond("job", '7"}|.*', "--prometheus.url", url)
        assert done.returncode == 2 and done.stderr.count("\n") == 1 and "no job" in done.stderr
    done = gpumond("job", "1", "--prometheus.url", url)
    assert done.returncode == 2 and "cannot reach" in done.stderr


def test_tls_with_a_password_under_a_prefix(tmp_path):
    certify(tmp_path, "server")
    web = {
        "tls_server_config": {"cert_file": "server.crt", "key_file": "server.key"},
        "basic_auth_users": {"ada": bcrypt.hashpw(b"sesame", bcrypt.gensalt(4)).decode()},
    }
    files = {"web.yml": json.dumps(web), "prometheus.yml": "", "right": "sesame\r\n", "wrong": "x"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    address = f"127.0.0.1:{free_port()}"
    flags = "--config.file=prometheus.yml --storage.tsdb.path=tsdb --web.config.file=web.yml"
    flags += f" --web.listen-address={address} --web.route-prefix=/p"

    def says(path="/p", password="right", ca="server.crt"):
        words = f"--prometheus.url=https://{address}{path} --prometheus.username=ada"
        words += f" --prometheus.password-file={password} --prometheus.ca-file={ca}"
        return gpumond("job", "1", *words.split(), cwd=tmp_path).stderr

    with subprocess.Popen(["prometheus", *flags.split()], cwd=tmp_path) as server:
        try:
            wait_for(lambda: "has no job 1" in says())
            assert "refused the password" in says(password="wrong")
            assert "is not trusted" in says(ca="")
            assert "does not answer as Prometheus" in says(path="/other")
        finally:
            server.kill()

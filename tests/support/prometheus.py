"""Prometheus and its companions, on loopback, with the files of deploy/."""

import contextlib
import json
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

from tests.support.daemon import free_port, wait_for

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def load(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def fetch(url, data=None):
    with _DIRECT.open(url, data, timeout=60) as response:
        return response.read().decode()


@contextlib.contextmanager
def running(program, folder, *flags, ready="/-/ready"):
    """Yields the address. Debian puts prometheus- before the companions' names."""
    path = shutil.which(program) or shutil.which(f"prometheus-{program}".replace("_", "-"))
    assert path, f"these tests need {program} on PATH"
    address = f"127.0.0.1:{free_port()}"
    log = folder / f"{program}.log"

    def is_ready():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            return fetch(f"http://{address}{ready}")

    command = [path, f"--web.listen-address={address}", *flags]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            wait_for(is_ready, 120)
            yield address
        finally:
            process.kill()


@contextlib.contextmanager
def prometheus(folder, targets, alertmanager=None, hurry=True):
    """`targets` are groups as in targets.yml. In a hurry, minutes of waiting become seconds."""
    config = load("prometheus/prometheus.yml")
    config["alerting"]["alertmanagers"][0]["static_configs"][0]["targets"] = (
        [alertmanager] if alertmanager else []
    )
    files = {"prometheus.yml": config, "targets.yml": targets}
    files |= {name: load(f"prometheus/{name}") for name in config["rule_files"]}
    if hurry:
        config["global"] |= {"scrape_interval": "2s", "evaluation_interval": "2s"}
        for group in (group for name in config["rule_files"] for group in files[name]["groups"]):
            group.pop("interval", None)
            for rule in group["rules"]:
                rule.update({"for": "8s"} if "for" in rule else {})
    for name, content in files.items():
        (folder / name).write_text(yaml.safe_dump(content))
    flags = f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/tsdb"
    with running("prometheus", folder, *flags, f"--web.user-assets={ROOT}/docs") as address:
        yield Prometheus(address)


class Prometheus:
    def __init__(self, address):
        self.url = f"http://{address}"

    def api(self, path, **form):
        data = urllib.parse.urlencode(form).encode() if form else None
        try:
            return json.loads(fetch(f"{self.url}/api/v1/{path}", data))["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{form}: {error.read().decode()}") from None

    def query(self, expr):
        """Each series' labels, and its value."""
        return [
            (s["metric"], float(s["value"][1])) for s in self.api("query", query=expr)["result"]
        ]

    def rules(self):
        return [rule for group in self.api("rules")["groups"] for rule in group["rules"]]

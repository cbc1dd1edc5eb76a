"""What 1,000 nodes cost Prometheus: python -m benchmarks.fleet [-- FLAGS OF gpumond run]

The nodes are copies of three demo daemons' pages. Four make a job, and one job in ten has a
straggler. Prometheus runs with the configuration and the rules of deploy/ as they are.
"""

import argparse
import contextlib
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.daemon import Daemon, samples, wait_for
from tests.support.prometheus import fetch, prometheus

NODES_A_JOB, JOBS_A_STRAGGLER = 4, 10


def scenario(node):
    job, rank = divmod(node, NODES_A_JOB)
    return "healthy" if job % JOBS_A_STRAGGLER else "waiting" if rank else "straggler"


@contextlib.contextmanager
def copies(daemons):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            node = int(self.path[1:])
            page = daemons[scenario(node)].get("/metrics")[1]
            page = page.replace('"4242"', f'"{node // NODES_A_JOB}"')
            page = page.replace("GPU-demo-", f"GPU-demo-{node}-").replace("original", f"n{node}")
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(page.encode())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 256
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def own_metric(server, name):
    return samples(fetch(f"{server.url}/metrics"), name)[0].value


def measure(server, nodes, minutes):
    wait_for(lambda: len(server.query("up == 1")) == nodes, 300)
    start, cpu = time.monotonic(), own_metric(server, "process_cpu_seconds_total")
    times = defaultdict(dict)
    while time.monotonic() - start < 60 * minutes:
        time.sleep(20)
        for group in server.api("rules")["groups"]:
            taken = times[group["name"], group["interval"]]
            taken[group["lastEvaluation"]] = group["evaluationTime"]
    cores = (own_metric(server, "process_cpu_seconds_total") - cpu) / (time.monotonic() - start)
    [(_, series)] = server.query("avg(scrape_samples_scraped)")
    firing = server.query('ALERTS{alertstate="firing"}')
    named = {(labels["alertname"], labels.get("node"), labels.get("gpu")) for labels, _ in firing}
    due = {("GpuHoldsUpJob", f"n{n}", "5") for n in range(nodes) if scenario(n) == "straggler"}
    print(f"{nodes} nodes, {series:.0f} series each")
    print(f"series in all: {own_metric(server, 'prometheus_tsdb_head_series'):.0f}")
    print(f"memory: {own_metric(server, 'process_resident_memory_bytes') / 2**30:.1f} GiB")
    print(f"cores: {cores:.2f}")
    print(f"stragglers named: {len(named & due)} of {len(due)}; other alerts: {len(named - due)}")
    for (name, interval), seconds in times.items():
        median, each = statistics.median(seconds.values()), [round(s, 2) for s in seconds.values()]
        print(f"{name}: median {median:.2f} s of {interval} s, worst {max(each)} s, in turn {each}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--minutes", type=float, default=6, help="alerts fire after 5")
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags = "--node-name", "original", *args.flags
        daemons = {
            name: stack.enter_context(Daemon(folder / name, "--demo", name, *flags))
            for name in ("healthy", "waiting", "straggler")
        }
        address = stack.enter_context(copies(daemons))
        targets = [
            {
                "targets": [address],
                "labels": {"__metrics_path__": f"/{n}", "instance": f"n{n}:9466"},
            }
            for n in range(args.nodes)
        ]
        server = stack.enter_context(prometheus(folder, targets, hurry=False))
        measure(server, args.nodes, args.minutes)


if __name__ == "__main__":
    main()

"""CPU, memory and scrape time of gpumond beside nvitop-exporter and an nvidia-smi loop.

    python -m benchmarks.cost [--stand-in GPUS] [--seconds N] [--peer-python PATH] [--earlier PATH]

All run at once, and all of each one's processes count. On a real GPU, start a load first.
"""

import argparse
import contextlib
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.daemon import GPUMOND, children, free_port, wait_for
from tests.support.standin import StandIn

SCRAPE_SECONDS = 15
WARM_SECONDS = 62  # in a job's first minute, the detector concludes five times as often
SMI_FIELDS = "timestamp,index,utilization.gpu,utilization.memory,power.draw,memory.used,clocks.sm"


class Contender:
    def __init__(self, stack, command, env, port=None):
        self.port = port
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = stack.enter_context(subprocess.Popen(command, env=env, **quiet))
        stack.callback(self.process.terminate)

    def pids(self):
        return [self.process.pid, *children(self.process.pid)]

    def cpu_seconds(self):
        # The kernel's CPU clock of each process, which counts its finished threads too.
        return [time.clock_gettime((~pid << 3) | 2) for pid in self.pids()]

    def cpu_since(self, before, seconds):
        own, *rest = (
            100 * (b - a) / seconds for a, b in zip(before, self.cpu_seconds(), strict=True)
        )
        return {"CPU, % of a core": own + sum(rest)} | (
            {"  its child's": sum(rest)} if rest else {}
        )

    def pss_mib(self):
        texts = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in self.pids()]
        return sum(int(text.split("\nPss:")[1].split()[0]) for text in texts) / 1024

    def scrape(self, encoding="gzip"):
        """Milliseconds from connecting to the last byte, and the bytes."""
        request = f"GET /metrics HTTP/1.0\r\nAccept-Encoding: {encoding}\r\n\r\n".encode()
        start = time.perf_counter()
        with socket.socket() as sock:
            sock.connect(("127.0.0.1", self.port))
            sock.sendall(request)
            reply = b"".join(iter(lambda: sock.recv(2**20), b""))
        return (time.perf_counter() - start) * 1000, reply

    def series(self):
        with contextlib.suppress(OSError):
            body = self.scrape("identity")[1].partition(b"\r\n\r\n")[2]
            return sum(not line.startswith(b"#") for line in body.splitlines())
        return 0


def start_all(stack, folder, env, peer_python, earlier):
    def ours(*flags, program=GPUMOND):
        port = free_port()
        place = ["--web.listen-address", f"127.0.0.1:{port}", "--state-dir", f"{folder}/{port}"]
        return Contender(stack, [*program, "run", *place, *flags], env, port)

    port, launcher = free_port(), Path(__file__).with_name("nvitop_on_loopback.py")
    peer = [peer_python, launcher, "--port", str(port), "--interval", "1"]
    contenders = {
        "nvitop-exporter, 1 s": Contender(stack, peer, env, port),
        "gpumond, 1 s": ours("--interval", "1s"),
        "gpumond, defaults": ours(),
    }
    if earlier:
        contenders["earlier, defaults"] = ours(program=[earlier])
    if shutil.which("nvidia-smi") and "STANDIN_STATE" not in env:
        loop = ["nvidia-smi", f"--query-gpu={SMI_FIELDS}", "--format=csv", "--loop=1"]
        contenders["nvidia-smi loop, 1 s"] = Contender(stack, loop, env)
    return contenders


def measure(contenders, seconds):
    servers = [one for one in contenders.values() if one.port]
    for server in servers:
        wait_for(lambda server=server: server.series() > 30)
    time.sleep(WARM_SECONDS)
    for server in servers:
        server.scrape()
    before, start = {one: one.cpu_seconds() for one in contenders.values()}, time.monotonic()
    while time.monotonic() - start < seconds:
        time.sleep(SCRAPE_SECONDS)
        for server in servers:
            server.scrape()
    elapsed = time.monotonic() - start
    results = {
        one: one.cpu_since(used, elapsed) | {"PSS, MiB": one.pss_mib()}
        for one, used in before.items()
    }
    timings = {server: [] for server in servers}
    for _ in range(11):
        time.sleep(2.1)
        for server in servers:
            timings[server].append([server.scrape()[0] for _ in range(6)])
    for server, rounds in timings.items():
        results[server] |= {
            "first scrape, ms": statistics.median(times[0] for times in rounds),
            "repeated scrape, ms": statistics.median(t for times in rounds for t in times[1:]),
            "series": server.series(),
        }
    return {name: results[one] for name, one in contenders.items()}


def status_seconds(state_dir, env):
    times = []
    for _ in range(7):
        start = time.perf_counter()
        command = [*GPUMOND, "status", "--state-dir", state_dir]
        subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", type=int, metavar="GPUS", help="each with 18 links")
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--peer-python", default=sys.executable, help="has nvitop-exporter")
    parser.add_argument("--earlier", metavar="PROGRAM", help="another gpumond to run beside")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        env = dict(os.environ)
        if args.stand_in:
            env = StandIn(folder, args.stand_in, pids=[os.getpid()], link_kib_a_second=10**6).env
        contenders = start_all(stack, folder, env, args.peer_python, args.earlier)
        results = measure(contenders, args.seconds)
        peer = results["nvitop-exporter, 1 s"]
        for name, figures in results.items():
            print(name)
            for what, figure in figures.items():
                ratio = f"x{figure / peer[what]:.2f}" if what in peer else ""
                print(f"  {what:20} {figure:9.3f}  {ratio}")
        served = f"{folder}/{contenders['gpumond, defaults'].port}"
        print(f"status from the daemon   {status_seconds(served, env):.3f} s")
        print(f"status with no daemon    {status_seconds(folder, env):.3f} s")


if __name__ == "__main__":
    main()

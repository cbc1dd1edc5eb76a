"""A scrape beside stalled clients and wrong passwords: python -m benchmarks.crowd

Each scrape opens a new connection to a demo daemon, so its handshake counts too.
"""

import base64
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import bcrypt

from tests.support.daemon import Daemon
from tests.support.web import certify, connect, get, trusting

CLIENTS, SCRAPES = (200, 900), 30


def credentials(password):
    return "Basic " + base64.b64encode(f"prom:{password}".encode()).decode()


def request(password):
    return f"GET /metrics HTTP/1.1\r\nAuthorization: {credentials(password)}\r\n\r\n".encode()


CROWDS = {  # what the nth client sends
    "silent": None,
    "half a request": lambda n: b"GET /met",
    "never reads": lambda n: request("right") * 20,
    "wrong passwords": lambda n: request(n),
}


def scrape(daemon, tls):
    start = time.perf_counter()
    headers = {"Authorization": credentials("right"), "Accept-Encoding": "gzip"}
    assert get(daemon, headers=headers, tls=tls).status == 200
    return 1000 * (time.perf_counter() - start)


def measure(folder, tls, count, message):
    """On a new daemon, which has not yet seen the right password."""
    flags = "--demo", "healthy", "--web.config.file", folder / "web.yml"
    with Daemon(folder, *flags) as daemon, contextlib.ExitStack() as stack:
        for n in range(count):
            sock = stack.enter_context(connect(daemon))
            if message:
                if tls:
                    sock = stack.enter_context(tls.wrap_socket(sock, server_hostname="127.0.0.1"))
                sock.sendall(message(n))
        first, *later = (scrape(daemon, tls) for _ in range(SCRAPES))
        return first, statistics.median(later), max(later)


def main():
    users = f"basic_auth_users: {{prom: {bcrypt.hashpw(b'right', bcrypt.gensalt(10)).decode()}}}\n"
    secure = "tls_server_config: {cert_file: server.crt, key_file: server.key}\n"
    print("scheme  clients  crowd            first ms  median ms  worst ms  median / alone")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        certify(folder, "server")
        for scheme, tls in ("http", None), ("https", trusting(folder)):
            (folder / "web.yml").write_text(users + (secure if tls else ""))
            alone = None
            for count, crowd in (0, "alone"), *((n, crowd) for n in CLIENTS for crowd in CROWDS):
                first, median, worst = measure(folder, tls, count, CROWDS.get(crowd))
                alone = alone or median
                figures = f"{first:8.0f}  {median:9.2f}  {worst:8.1f}  {median / alone:14.1f}"
                print(f"{scheme:6}  {count:7}  {crowd:15}  {figures}")


if __name__ == "__main__":
    main()

"""A server over a backend that a test can steer, and certificates for it."""

import contextlib
import http.client
import json
import socket
import ssl
import subprocess

from gpumond.export.server import Server
from gpumond.export.settings import split_address


class FakeBackend:
    def __init__(self):
        self.text = b"".join(b'reading{n="%d"} 1\n' % n for n in range(20000))
        self.json = {"schema_version": 1}
        self.is_alive = self.is_ready = True

    def metrics(self, openmetrics, view):
        return self.text + b"# EOF\n" if openmetrics else self.text

    def http_status(self, view):
        return json.dumps(self.json).encode()

    def alive(self):
        return self.is_alive

    def ready(self):
        return self.is_ready


@contextlib.contextmanager
def serving(backend=None, web_config=None, address="127.0.0.1:0", **options):
    server = Server(address, web_config, backend or FakeBackend(), **options)
    with contextlib.closing(server):
        server.start()
        yield server


def connect(server, source=None):
    return socket.create_connection(split_address(server.address), 20, source and (source, 0))


def client(server, tls=None):
    if tls:
        return http.client.HTTPSConnection(server.address, timeout=20, context=tls)
    return http.client.HTTPConnection(server.address, timeout=20)


def ask(connection, path="/metrics", headers=None, method="GET"):
    connection.request(method, path, headers=headers or {})
    response = connection.getresponse()
    response.body = response.read()
    return response


def get(server, path="/metrics", headers=None, method="GET", tls=None):
    with contextlib.closing(client(server, tls)) as connection:
        return ask(connection, path, headers, method)


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(2**16), b""))


def certify(folder, name):
    """Writes NAME.crt, which signs itself, and NAME.key."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    command += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1,DNS:{name}.test"
    command += f" -keyout {name}.key -out {name}.crt"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


def trusting(folder, name="server", identity=None):
    context = ssl.create_default_context(cafile=folder / f"{name}.crt")
    if identity:
        context.load_cert_chain(folder / f"{identity}.crt", folder / f"{identity}.key")
    return context

"""A kubelet on a Unix socket and an API server on loopback, which a test steers."""

import contextlib
import json
import queue
import socket
import socketserver
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit
from uuid import NAMESPACE_DNS, uuid5

import h2.config
import h2.connection
import h2.events

from tests.support.web import certify


def field(number, *parts):
    value = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    size, length = len(value), b""
    while size > 127:
        length, size = length + bytes([size & 127 | 128]), size >> 7
    return bytes([number << 3 | 2]) + length + bytes([size]) + value


def listed(name, *ids, resource="nvidia.com/gpu", claims=()):
    """One pod of the kubelet's reply. `name` is NAMESPACE/NAME."""
    namespace, name = name.split("/")
    devices = [field(2, field(1, resource), field(2, one)) for one in ids]
    devices += [field(5, field(4, field(2, driver), field(4, one))) for driver, one in claims]
    return field(1, field(1, name), field(2, namespace), field(3, field(1, "main"), *devices))


def uid_of(text):
    return str(uuid5(NAMESPACE_DNS, text))


def pod(name, owner=None, labels=None, phase="Running", made="", privileged=False, **more):
    """As the API server has it. `owner` is its controller's API version, kind and name."""
    namespace, short = name.split("/")
    about = {"namespace": namespace, "name": short, "uid": uid_of(name + made), **more}
    if owner:
        reference = dict(zip(("apiVersion", "kind", "name"), owner, strict=True))
        about["ownerReferences"] = [
            reference | {"uid": uid_of(f"{owner}{made}"), "controller": True}
        ]
    spec = {"containers": [{"securityContext": {"privileged": privileged}}]}
    return {"metadata": about | {"labels": labels or {}}, "spec": spec, "status": {"phase": phase}}


def until(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


@contextlib.contextmanager
def _serving(server):
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


class _Kubelet(socketserver.BaseRequestHandler):
    def handle(self):
        http = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        http.initiate_connection()
        reply, unsent = self.server.reply, None
        with contextlib.suppress(OSError):
            while data := self.request.recv(2**16):
                events = http.receive_data(data)
                if reply is not None and any(isinstance(e, h2.events.StreamEnded) for e in events):
                    http.send_headers(1, [(":status", "200")])
                    unsent = memoryview(len(reply).to_bytes(5, "big") + reply)
                while unsent and (room := min(http.local_flow_control_window(1), 2**14)):
                    http.send_data(1, bytes(unsent[:room]))
                    if not (unsent := unsent[room:]):
                        http.send_headers(1, [("grpc-status", self.server.status)], end_stream=True)
                self.request.sendall(http.data_to_send())


def kubelet(path, reply=b""):
    """Set its `reply`, where None makes it hang, and its gRPC `status`."""
    server = socketserver.ThreadingUnixStreamServer(str(path), _Kubelet)
    server.reply, server.status = reply, "0"
    return _serving(server)


class _Api(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        server.requests.append((url.path, query, self.headers["Authorization"]))
        self.send_response(server.status if url.path in server.items else 404)
        self.end_headers()
        with contextlib.suppress(OSError):
            if "watch" not in query:
                items = server.items.get(url.path)
                answer = {"metadata": {"resourceVersion": "1"}, "items": items}
                self.wfile.write(json.dumps(answer).encode())
            while "watch" in query and (event := server.events.get()):
                self.wfile.write(
                    json.dumps({"type": event[0], "object": event[1]}).encode() + b"\n"
                )

    def log_message(self, *arguments):
        pass


def api_server(folder, pods=()):
    """`folder` becomes the service account's. None among its `events` ends a watch."""
    certify(folder, "ca")
    (folder / "token").write_text("first\n")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "ca.crt", folder / "ca.key")
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Api)
    server.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.url, server.status = f"https://127.0.0.1:{server.server_port}", 200
    server.items, server.events, server.requests = {"/api/v1/pods": list(pods)}, queue.Queue(), []
    return _serving(server)

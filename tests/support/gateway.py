"""Servers on loopback that stand in for Prometheus, or for what a site puts in front of it."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.parse import parse_qsl, urlencode, urlsplit

from tests.support.prometheus import fetch


@contextlib.contextmanager
def gateway(answer):
    """`answer` gives the status, the headers and the body for a request, which has a `form`.

    The body is text or bytes, or else an iterator of bytes that are sent as they come.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            posted = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
            self.form = dict(parse_qsl(posted or urlsplit(self.path).query))
            status, headers, body = answer(self)
            body = body.encode() if isinstance(body, str) else body
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            with contextlib.suppress(ConnectionError):
                self.end_headers()
                for piece in [body] if isinstance(body, bytes) else body:
                    self.wfile.write(piece)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def success(result, **more):
    return 200, {}, json.dumps({"status": "success", "data": {"result": result}, **more})


def thanos(behind, longest=float("inf"), tenant=None):
    """An `answer` that does to a request what Thanos's query frontend does, by its source.

    It rounds both ends of a range down to the step, and refuses a long one in plain text.
    """

    def answer(request):
        if request.headers["THANOS-TENANT"] != tenant:
            return success([])
        form = request.form
        if "step" in form:
            start, end, step = (float(form[name]) for name in ("start", "end", "step"))
            if end - start > longest:
                return 400, {}, "the query time range exceeds the limit (query length: 2h, ...)"
            form |= {"start": start // step * step, "end": end // step * step}
        return behind(request)

    return answer


def relay(url, change=lambda series: series):
    """An `answer` from the server at `url`. `change` edits each series."""

    def answer(request):
        path, form = urlsplit(request.path).path, urlencode(request.form).encode()
        try:
            text = fetch(url + path, form)
        except HTTPError as error:
            return error.code, {}, error.read()
        return success(list(map(change, json.loads(text)["data"]["result"])))

    return answer

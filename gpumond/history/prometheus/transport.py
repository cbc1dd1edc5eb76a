"""One request to the server: TLS, credentials, redirects, and a line for each way to fail."""

import ssl
import threading
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlencode, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
import webencodings
from urllib3.exceptions import HTTPError, NewConnectionError, ProxyError

from gpumond import __version__
from gpumond.model.errors import UserError

MAX_ANSWER_BYTES = 2**28
MAX_SECRET_BYTES = 2**16
MAX_GET_BYTES = 4000  # proxies refuse long URLs, and some allow nothing but GET
MAX_REDIRECTS = 3
PARALLEL = 4  # requests; a server runs 20 at once by default, or two for each core
TENANT_HEADERS = "X-Scope-OrgID", "THANOS-TENANT"  # of Mimir and Cortex, and of Thanos


class Transport:
    def __init__(
        self,
        url: str,
        *,
        username: str = "",
        password_file: Path | None = None,
        token_file: Path | None = None,
        ca_file: Path | None = None,
        tenant: str = "",
        tenant_header: str = "",
        timeout: float = 30,
    ) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or "@" in parts.path + parts.query + parts.fragment:  # it may hold a password
            raise UserError("prometheus.url: expected a URL such as https://prometheus:9090")
        path = parts.path.rstrip("/").removesuffix("/api/v1")
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"  # safe to print
        self._timeout = timeout
        self._headers = {"User-Agent": f"gpumond/{__version__}", "Accept-Encoding": "gzip"}
        if tenant:
            names = [tenant_header] if tenant_header else TENANT_HEADERS
            self._headers |= dict.fromkeys(names, tenant)
        username = username or unquote(parts.username or "")
        if token_file and (username or password_file):
            raise UserError("set prometheus.token-file or a user name and password, not both")
        if password_file and not username:
            raise UserError("prometheus.password-file needs prometheus.username")
        if token_file:
            self._headers["authorization"] = f"Bearer {_secret(token_file)}"
        elif username:
            password = _secret(password_file) if password_file else unquote(parts.password or "")
            pair = f"{username}:{password}".encode(errors="surrogateescape").decode("latin-1")
            self._headers |= urllib3.make_headers(basic_auth=pair)
        try:
            context = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            why = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise UserError(f"cannot read {ca_file}: {why}") from None
        self._pool = _pool(self.url, context, timeout)

    def ask(self, path: str, parameters: dict[str, str]) -> tuple[int, bytes]:
        """The status and the body, within the timeout."""
        # A socket's timeout starts again with each byte, so the wait is timed from outside.
        answer: Future[tuple[int, bytes]] = Future()

        def work() -> None:
            try:
                answer.set_result(self._follow(self.url + path, urlencode(parameters)))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        if not wait([answer], self._timeout).done:
            raise UserError(
                f"{self.url} gave no whole answer in {self._timeout:g} s (--prometheus.timeout)"
            )
        return answer.result()

    def _follow(self, url: str, form: str) -> tuple[int, bytes]:
        for _ in range(MAX_REDIRECTS + 1):
            status, location, body = self._send(url, form)
            if status in (401, 403):
                raise UserError(self._refusal(status, body))
            if not (300 <= status < 400 and location):
                return status, body
            try:
                old, new = urlsplit(url), urlsplit(urljoin(url, location))
            except ValueError:
                raise UserError(f"{self.url} redirects to something that is no URL") from None
            if new.hostname != old.hostname or new.scheme not in (old.scheme, "https"):
                raise UserError(
                    f"{self.url} redirects to {new.scheme}://{new.hostname}, which is not "
                    "followed; if that is Prometheus, set prometheus.url to it"
                )
            if new.scheme == old.scheme and new.netloc != old.netloc:
                raise UserError(f"{self.url} redirects to another port; set prometheus.url to it")
            url = new._replace(query="", fragment="").geturl()
        raise UserError(f"{self.url} redirects again and again")

    def _send(self, url: str, form: str) -> tuple[int, str | None, bytes]:
        short = len(form) < MAX_GET_BYTES
        try:
            answer = self._pool.request(
                "GET" if short else "POST",
                f"{url}?{form}" if short else url,
                body=None if short else form,
                headers=self._headers | {"Content-Type": "application/x-www-form-urlencoded"},
                redirect=False,
                preload_content=False,
            )
            body = answer.read(MAX_ANSWER_BYTES + 1)
        except (HTTPError, OSError, ValueError) as error:
            raise UserError(self._failure(error)) from None
        if len(body) > MAX_ANSWER_BYTES:
            raise UserError(f"{self.url} sent more than 256 MiB; try a shorter --since")
        return answer.status, answer.headers.get("Location"), body

    def _refusal(self, status: int, body: bytes) -> str:
        if b"no org id" in body:
            return f"{self.url} wants a tenant (HTTP {status}): set prometheus.tenant"
        if "authorization" in self._headers:
            return f"{self.url} refused the password or token (HTTP {status})"
        return (
            f"{self.url} wants credentials (HTTP {status}): set prometheus.username and "
            "prometheus.password-file, or prometheus.token-file"
        )

    def _failure(self, error: Exception) -> str:
        cause: BaseException = error
        while isinstance(cause, HTTPError) and (inner := cause.__cause__ or cause.__context__):
            cause = inner
        match cause:
            case ssl.SSLCertVerificationError():
                return (
                    f"the certificate of {self.url} is not trusted: "
                    f"{cause.verify_message.rstrip('.')} (see --prometheus.ca-file)"
                )
            case ssl.SSLError():
                return f"TLS with {self.url} failed: {cause.reason}; does it serve https?"
            case OSError() if isinstance(error, NewConnectionError | ProxyError):
                way = " through the proxy" * isinstance(error, ProxyError)
                return f"cannot reach Prometheus at {self.url}{way}: {cause.strerror or cause}"
            case _ if isinstance(error, ValueError):  # its text may hold a header
                return f"cannot ask {self.url}: the URL, token or tenant has a barred character"
        return f"{self.url} broke off its answer, or does not speak HTTP"


def _pool(url: str, context: ssl.SSLContext, timeout: float) -> urllib3.PoolManager:
    """Through the proxy that the environment names, if any."""
    options: dict[str, Any] = {"ssl_context": context, "retries": False, "maxsize": PARALLEL}
    options["timeout"] = 2 * timeout  # only ends a request that has been given up
    parts = urlsplit(url)
    if not (proxy := getproxies().get(parts.scheme)) or proxy_bypass(parts.netloc):
        return urllib3.PoolManager(**options)
    try:
        address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        headers = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
        return urllib3.ProxyManager(address.url, proxy_headers=headers, **options)
    except ValueError:
        raise UserError(f"{parts.scheme}_proxy: expected a URL such as http://proxy:3128") from None


def _secret(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            text: str = webencodings.decode(file.read(MAX_SECRET_BYTES), "utf-8")[0].strip()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(text.splitlines()) != 1:
        raise UserError(f"{path} must hold the password or token alone, on one line")
    return text

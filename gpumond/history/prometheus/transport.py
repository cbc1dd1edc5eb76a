"""One request to the server: TLS, credentials, redirects, and a line for each way to fail."""

import base64
import http.client
import ssl
import urllib.request
from pathlib import Path
from urllib.parse import unquote, urlencode, urljoin, urlsplit

import webencodings

from gpumond import __version__
from gpumond.model.errors import UserError

MAX_ANSWER_BYTES = 2**28
MAX_SECRET_BYTES = 2**16
MAX_GET_BYTES = 4000  # proxies refuse long URLs, and some allow nothing but GET
MAX_REDIRECTS = 3


class Transport:
    def __init__(
        self,
        url: str,
        *,
        username: str = "",
        password_file: Path | None = None,
        token_file: Path | None = None,
        ca_file: Path | None = None,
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
        self._headers = {"User-Agent": f"gpumond/{__version__}"}
        username = username or unquote(parts.username or "")
        if token_file and (username or password_file):
            raise UserError("set prometheus.token-file or a user name and password, not both")
        if password_file and not username:
            raise UserError("prometheus.password-file needs prometheus.username")
        if token_file:
            self._headers["Authorization"] = f"Bearer {_secret(token_file)}"
        elif username:
            password = _secret(password_file) if password_file else unquote(parts.password or "")
            pair = f"{username}:{password}".encode(errors="surrogateescape")
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        try:
            context = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            why = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise UserError(f"cannot read {ca_file}: {why}") from None
        # With no other handlers, every status comes back as it is, and no redirect is followed.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.ProxyHandler())
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler(context=context))

    def ask(self, path: str, parameters: dict[str, str]) -> tuple[int, bytes]:
        """The status and the body."""
        url, form = self.url + path, urlencode(parameters)
        for _ in range(MAX_REDIRECTS + 1):
            status, location, body = self._send(url, form)
            if status in (401, 403):
                raise UserError(self._refusal(status))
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
        target, data = (
            (f"{url}?{form}", None) if len(form) < MAX_GET_BYTES else (url, form.encode())
        )
        try:
            request = urllib.request.Request(target, data, self._headers)
            with self._opener.open(request, timeout=self._timeout) as answer:
                body = answer.read(MAX_ANSWER_BYTES + 1)
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise UserError(self._failure(getattr(error, "reason", None), error)) from None
        if len(body) > MAX_ANSWER_BYTES:
            raise UserError(f"{self.url} sent more than 256 MiB; try a shorter --since")
        return answer.status, answer.headers.get("Location"), body

    def _refusal(self, status: int) -> str:
        if "Authorization" in self._headers:
            return f"{self.url} refused the password or token (HTTP {status})"
        return (
            f"{self.url} wants credentials (HTTP {status}): set prometheus.username and "
            "prometheus.password-file, or prometheus.token-file"
        )

    def _failure(self, reason: object, error: Exception) -> str:
        match cause := reason if isinstance(reason, Exception) else error:
            case ssl.SSLCertVerificationError():
                return (
                    f"the certificate of {self.url} is not trusted: "
                    f"{cause.verify_message.rstrip('.')} (see --prometheus.ca-file)"
                )
            case ssl.SSLError():
                return f"TLS with {self.url} failed: {cause.reason}; does it serve https?"
            case TimeoutError():
                return f"{self.url} gave no answer in {self._timeout:g} s (--prometheus.timeout)"
            case OSError():
                return f"cannot reach Prometheus at {self.url}: {cause.strerror or cause}"
            case http.client.InvalidURL() | ValueError():  # their text may hold a header
                return f"cannot ask {self.url}: the URL or the token has a character that is barred"
        return f"{self.url} broke off its answer, or does not speak HTTP"


def _secret(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            text: str = webencodings.decode(file.read(MAX_SECRET_BYTES), "utf-8")[0].strip()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(text.splitlines()) != 1:
        raise UserError(f"{path} must hold the password or token alone, on one line")
    return text

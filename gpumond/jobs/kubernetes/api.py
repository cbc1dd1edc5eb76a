"""A small client for the API server, with the rights of the pod's service account."""

import base64
import contextlib
import http.client
import json
import os
import ssl
from collections.abc import Iterator
from typing import TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec

from gpumond.jobs.settings import KubernetesSettings

T = TypeVar("T")

SECONDS = 10.0
MOST_BYTES = 2**25


class ApiError(Exception):
    """Its text says why. `status` is HTTP's, if there was an answer."""

    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status


def parse(text: bytes | msgspec.Raw, kind: type[T]) -> T:
    """Keeps only the fields that `kind` has."""
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise ApiError(f"cannot read the API server's answer: {error}") from None


class Api:
    def __init__(self, settings: KubernetesSettings) -> None:
        self._account = settings.service_account
        host, port = (os.environ.get(f"KUBERNETES_SERVICE_{name}") for name in ("HOST", "PORT"))
        own = f"https://{f'[{host}]' if ':' in host else host}:{port or 443}" if host else ""
        self.url = settings.api_server or own  # empty outside a pod

    def account_uid(self) -> str:
        """The service account's, from the claims of its token. Empty if there is none."""
        try:
            claims = (self._account / "token").read_text().split(".")[1]
            about = json.loads(base64.urlsafe_b64decode(claims + "=="))["kubernetes.io"]
            return str(about["serviceaccount"]["uid"])
        except (OSError, ValueError, LookupError, TypeError):
            return ""

    def get(self, path: str, kind: type[T], **query: str) -> T:
        with self.request(f"{path}?{urlencode(query)}" if query else path) as answer:
            return parse(answer.read(MOST_BYTES), kind)

    @contextlib.contextmanager
    def request(
        self,
        path: str,
        method: str = "GET",
        body: bytes | None = None,
        content_type: str = "application/json",
        seconds: float = SECONDS,
    ) -> Iterator[http.client.HTTPResponse]:
        """Raises ApiError, also while the answer is read. `seconds` limits each silence."""
        if not self.url:
            raise ApiError("this is no pod, and kubernetes.api-server is not set")
        try:
            # Both files are read each time, since the kubelet replaces them.
            # A header with white space is refused, by an error that would quote the token.
            token = "".join((self._account / "token").read_text().split())
            trust = ssl.create_default_context(cafile=self._account / "ca.crt")
        except (OSError, ValueError) as error:
            raise ApiError(f"cannot use the service account in {self._account}: {error}") from None
        headers = {"Authorization": f"Bearer {token}", "Content-Type": content_type}
        try:
            host = urlsplit(self.url).netloc
            server = http.client.HTTPSConnection(host, timeout=min(seconds, SECONDS), context=trust)
            with contextlib.closing(server):
                server.request(method, path, body, headers)
                sock = server.sock
                with server.getresponse() as answer:
                    if answer.status >= 300:
                        text = f"answers {answer.status} to {method} {path.partition('?')[0]}"
                        raise ApiError(f"{self.url} {text}", answer.status)
                    sock.settimeout(seconds)
                    yield answer
        except (OSError, http.client.HTTPException) as error:
            raise ApiError(f"no answer from {self.url}: {error}") from None

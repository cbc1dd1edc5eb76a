"""Basic auth. bcrypt is slow on purpose, so it runs off the event loop, one check at a time."""

import asyncio
import base64
import hmac
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import bcrypt

from gpumond.export.web.messages import HttpError

_HASH = re.compile(r"\$2[aby]\$(0[4-9]|1[0-6])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")
_SIGNIFICANT_BYTES = 72  # bcrypt looks no further


@dataclass(eq=False)
class Attempt:
    host: str
    user: bytes
    password: bytes
    result: "asyncio.Future[bool]"


class Passwords:
    """Once a user's password has been seen, any other is known to be wrong without bcrypt."""

    def __init__(self, hashes: Mapping[str, str]) -> None:
        for user, hashed in hashes.items():
            if not _HASH.fullmatch(hashed):
                raise ValueError(
                    f"basic_auth_users.{user} is not a bcrypt hash of cost 4 to 16;"
                    " make one with htpasswd -nBC 10"
                )
        self.hashes = {user.encode(): hashed.encode() for user, hashed in hashes.items()}
        self._key = os.urandom(32)
        self._verified: dict[bytes, bytes] = {}  # a keyed digest of the password, by user
        self._waiting: list[Attempt] = []
        self._worker: asyncio.Task[None] | None = None

    async def verify(self, authorization: str, host: str, timeout: float) -> bool:
        scheme, _, token = authorization.partition(" ")
        try:
            user, _, password = base64.b64decode(token).partition(b":")
        except ValueError:
            return False
        if scheme.lower() != "basic" or user not in self.hashes:
            return False
        attempt = Attempt(host, user, password[:_SIGNIFICANT_BYTES], asyncio.Future())
        if user in self._verified:
            return self._matches_verified(attempt)
        if b"\0" in attempt.password:
            return False
        self._waiting.append(attempt)
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._check_waiting())
        try:
            await asyncio.wait([attempt.result], timeout=timeout)  # wait_for can lose a cancel
        finally:
            self._waiting.remove(attempt)
        if not attempt.result.done():
            raise HttpError(503, "too many passwords wait to be checked")
        return attempt.result.result()

    def _digest(self, attempt: Attempt) -> bytes:
        return hmac.digest(self._key, attempt.password, "sha256")

    def _matches_verified(self, attempt: Attempt) -> bool:
        return hmac.compare_digest(self._verified.get(attempt.user, b""), self._digest(attempt))

    def _pending(self) -> list[Attempt]:
        return [attempt for attempt in self._waiting if not attempt.result.done()]

    async def _check_waiting(self) -> None:
        while pending := self._pending():
            # The newest of the host with the fewest waiting, so a flood delays only its sender.
            queued = Counter(attempt.host for attempt in pending)
            attempt = min(reversed(pending), key=lambda one: queued[one.host])
            if await asyncio.to_thread(bcrypt.checkpw, attempt.password, self.hashes[attempt.user]):
                self._verified[attempt.user] = self._digest(attempt)
            for other in self._pending():  # a misconfigured scraper repeats one wrong password
                same = (other.user, other.password) == (attempt.user, attempt.password)
                if same or other.user in self._verified:
                    other.result.set_result(self._matches_verified(other))

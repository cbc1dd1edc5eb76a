"""Basic auth. bcrypt is slow on purpose, so it runs in one thread of its own, and rarely."""

import base64
import hmac
import os
import re
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import bcrypt

_HASH = re.compile(r"\$2[aby]\$(0[4-9]|1[0-6])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")
_SIGNIFICANT_BYTES = 72  # bcrypt looks no further


@dataclass(eq=False)
class Attempt:
    host: str
    user: bytes
    password: bytes
    correct: bool | None = None  # until it is checked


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
        self._proven: dict[bytes, bytes] = {}  # a keyed digest of the password, by user
        self._lock = threading.Lock()
        self._waiting: list[Attempt] = []
        self._checking = False

    def attempt(self, authorization: str, host: str) -> Attempt:
        scheme, _, token = authorization.partition(" ")
        try:
            user, _, password = base64.b64decode(token).partition(b":")
        except ValueError:
            return Attempt(host, b"", b"", correct=False)
        attempt = Attempt(host, user, password[:_SIGNIFICANT_BYTES])
        attempt.correct = self._recall(attempt) if scheme.lower() == "basic" else False
        if attempt.correct is None:
            with self._lock:
                self._waiting.append(attempt)
                if not self._checking:
                    threading.Thread(target=self._check_all, name="bcrypt", daemon=True).start()
                    self._checking = True
        return attempt

    def withdraw(self, attempt: Attempt) -> None:
        with self._lock:
            if attempt in self._waiting:
                self._waiting.remove(attempt)

    def _digest(self, attempt: Attempt) -> bytes:
        return hmac.digest(self._key, attempt.password, "sha256")

    def _recall(self, attempt: Attempt) -> bool | None:
        if attempt.user not in self.hashes or b"\0" in attempt.password:
            return False
        proven = self._proven.get(attempt.user)
        return None if proven is None else hmac.compare_digest(proven, self._digest(attempt))

    def _check_all(self) -> None:
        while attempt := self._take_next():
            correct = self._recall(attempt)
            if correct is None:
                correct = bcrypt.checkpw(attempt.password, self.hashes[attempt.user])
            if correct:
                self._proven[attempt.user] = self._digest(attempt)
            with self._lock:  # a misconfigured scraper sends the same one over and over
                for other in self._waiting:
                    if (other.user, other.password) == (attempt.user, attempt.password):
                        other.correct = correct
                self._waiting = [other for other in self._waiting if other.correct is None]
            attempt.correct = correct

    def _take_next(self) -> Attempt | None:
        """The newest of the host with the fewest waiting: a backlog delays only itself."""
        with self._lock:
            self._checking = bool(self._waiting)
            queued = Counter(attempt.host for attempt in self._waiting)
            return min(reversed(self._waiting), key=lambda a: queued[a.host], default=None)

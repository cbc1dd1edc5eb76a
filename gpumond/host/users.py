"""User names, cached because a lookup in LDAP can block."""

import pwd

from gpumond.host.timeout import call_with_timeout

MAX_CACHED = 1024


class UserNames:
    def __init__(self) -> None:
        self._names: dict[int, str] = {}

    def get(self, uid: int | None) -> str:
        """The uid as text, until a lookup has returned the name."""
        if uid is None:
            return ""
        if uid not in self._names:
            if len(self._names) >= MAX_CACHED:
                self._names.clear()
            self._names[uid] = str(uid)

            def look_up() -> None:  # a late result still reaches the cache
                self._names[uid] = pwd.getpwuid(uid).pw_name

            call_with_timeout(0.1, look_up)
        return self._names[uid]

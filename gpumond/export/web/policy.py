"""Who may ask, and how."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # OpenSSL and bcrypt take megabytes, which most nodes can keep
    from gpumond.export.web.passwords import Passwords
    from gpumond.export.web.tls import Tls


class Policy(NamedTuple):
    tls: "Tls | None" = None
    passwords: "Passwords | None" = None
    headers: Mapping[str, str] = {}

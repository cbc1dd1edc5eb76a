"""What the web config sets: TLS, basic auth and extra response headers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # loaded only with a web config that uses them
    from gpumond.export.web.passwords import Passwords
    from gpumond.export.web.tls import Tls


class Policy(NamedTuple):
    tls: "Tls | None" = None
    passwords: "Passwords | None" = None
    headers: Mapping[str, str] = {}

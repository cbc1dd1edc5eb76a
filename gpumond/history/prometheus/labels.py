"""Labels as the server gives them. A site's relabeling may have changed or dropped any."""

import re

Labels = dict[str, str]


def number(text: str) -> int | None:
    """A GPU's index, a rank or an XID, if it is written as gpumond writes them."""
    return int(text) if re.fullmatch("0|[1-9][0-9]{0,8}", text) else None

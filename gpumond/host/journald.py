"""Priorities for lines on standard error, as sd-daemon(3) defines them."""

import os

ERROR, WARNING, INFO = 3, 4, 6


def prefix(priority: int) -> str:
    """Empty unless standard error is the journal. The variable alone may be a parent's."""
    try:
        stream = os.fstat(2)
    except OSError:
        return ""
    is_journal = os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
    return f"<{priority}>" if is_journal else ""

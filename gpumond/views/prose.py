"""The report's sentences as HTML."""

import re
from collections.abc import Iterable, Iterator

from markupsafe import Markup

from gpumond.model.text import printable
from gpumond.views.schema import ReportJson

_SENTENCE_KEYS = {"verdict", "title", "evidence", "action", "advice", "unchecked", "notes"}
_COMMAND = r"(?<![^\s(])`([^`\s][^`]*)`(?![^\s.,:;)'])"


class Prose:
    """Sets `commands` as code. A backtick in the name of a phase, node or file is no markup."""

    def __init__(self, reports: Iterable[ReportJson]) -> None:
        names = {printable(name) for report in reports for name in _names(report)}
        longest_first = sorted(names, key=len, reverse=True)
        self._pattern = re.compile("|".join([*map(re.escape, longest_first), _COMMAND]))

    def __call__(self, text: str) -> Markup:
        text, result, done = printable(text), Markup(), 0
        for match in self._pattern.finditer(text):
            if match[1]:
                result += text[done : match.start()] + Markup("<code>%s</code>") % match[1]
                done = match.end()
        return result + text[done:]


def _names(value: object, key: str = "") -> Iterator[str]:
    """Other people's text that has a backtick."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _names(each, key if key == "verdict" else name)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _names(each, key)
    elif isinstance(value, str) and key not in _SENTENCE_KEYS and "`" in value and value.strip("`"):
        yield value

"""The pages of `top` as lines of text, and what each key does to them."""

from collections.abc import Iterator
from typing import Literal

from gpumond.analysis.run.names import name_nodes
from gpumond.analysis.why import Answer
from gpumond.analysis.why_ranks import Process
from gpumond.export.text.node import SIMULATED
from gpumond.model.grouping import grouped
from gpumond.model.shares import SHOWN
from gpumond.model.text import count, printable
from gpumond.top import table
from gpumond.top.alerts import Alert
from gpumond.top.board import Board
from gpumond.top.rows import Row, rest, rows
from gpumond.top.table import Glyphs, Line
from gpumond.wording import why
from gpumond.wording.ranks import capital, who
from gpumond.wording.terminal import wrapped_lines

FEWEST_NOTES = 5  # lines that the findings get, however long the table is


class Screen:
    def __init__(self, board: Board, glyphs: Glyphs, has_keys: bool = True) -> None:
        self._board, self._glyphs, self._has_keys = board, glyphs, has_keys
        self.page: Literal["table", "stack", "findings"] = "table"
        self._rows: list[Row] = []
        self._chosen: tuple[object, ...] | None = None  # until then, the cursor follows the suspect
        self._opened: set[str] = set()
        self._top = self._scroll = 0  # the first line in view, of the table and of the other pages

    @property
    def selected(self) -> Row | None:
        choices = [row for row in self._rows if row.key]
        return max(
            choices,
            key=lambda r: (
                r.key == self._chosen,
                r.is_late,
                r.is_odd and not r.is_mean,
                bool(r.ranks),
            ),
            default=None,
        )

    @property
    def job_id(self) -> str | None:
        """Of the selected rank."""
        row = self.selected
        return self._board.job_id or (row.ranks[0].job_id if row and row.ranks else None)

    def move(self, steps: int) -> None:
        keys = [row.key for row in self._rows if row.key]
        if self.page != "table":
            self._scroll = max(0, self._scroll + steps)
        elif row := self.selected:
            self._chosen = keys[max(0, min(len(keys) - 1, keys.index(row.key) + steps))]

    def fold(self) -> None:
        if self.page == "table" and (row := self.selected) and len(self._board.nodes) > 1:
            self._opened ^= {row.node}
            self._chosen = (row.node,)

    def turn_to(self, page: Literal["table", "stack", "findings"]) -> None:
        self.page, self._scroll = page, 0

    def lines(self, width: int, height: int, answer: Answer | None = None) -> list[Line]:
        """At most `height` lines, with nothing in them that could steer a terminal."""
        room = max(1, height - 2)
        if self.page == "table":
            body, keys = self._table(width, room), "Enter stack  f findings  q quit"
            keys = f"Space GPUs  {keys}" if len(self._board.nodes) > 1 else keys
            used = {s for row in self._rows for gpu in row.gpus for s in gpu.shares}
            states = [s for s in SHOWN if s in used or s not in ("busy", "unknown")]
            foot = table.legend(self._glyphs, states)
        else:
            page = self._stack(answer, width) if self.page == "stack" else self._notes(width)
            body, foot = list(page), []
            self._scroll = min(self._scroll, max(0, len(body) - room))
            more = len(body) > room + self._scroll
            keys = f"{'Down for more  ' * more}{'Enter look again  ' * (self.page == 'stack')}"
            body, keys = body[self._scroll :], f"{keys}Esc back  q quit"
        if self._has_keys:
            body += [[]] * room
            foot.append((keys.rjust(width - 1 - sum(len(text) for text, _ in foot)), "bold"))
        lines = [self._title(), *body[:room], foot][:height]
        return [list(_clipped(line, width)) for line in lines]

    def _title(self) -> Line:
        board, nodes = self._board, list(self._board.nodes.values())
        gpus = [gpu.status for node in nodes for gpu in node.gpus]
        silent = sum(bool(node.problem) for node in nodes)
        name = nodes[0].status.get("node", nodes[0].name)
        facts = (
            board.job_id and f"job {board.job_id}",
            count(len(nodes), board.noun) if nodes[1:] else name,
            silent and nodes[1:] and f"{silent} without readings",
            gpus and count(len(gpus), "GPU"),
            " and ".join(dict.fromkeys(gpu["model"] for gpu in gpus if gpu["model"])),
        )
        mark = [(SIMULATED, "critical"), ("  ", "")] if board.is_simulated else []
        return [*mark, (", ".join(str(fact) for fact in facts if fact), "bold")]

    def _table(self, width: int, room: int) -> list[Line]:
        self._rows = rows(self._board, room - 1 - FEWEST_NOTES, self._opened)
        notes = self._brief(width, max(FEWEST_NOTES, min(room // 2, room - 1 - len(self._rows))))
        shown, fit = self._rows, max(2, room - len(notes) - 1)
        if len(shown) > fit:
            at = shown.index(self.selected) if self.selected in shown and self._chosen else 0
            self._top = min(max(self._top, at - fit + 2), at, len(shown) - fit)
            shown = shown[self._top :]
            if len(shown) > fit:
                shown[fit - 1 :] = [rest(shown[fit - 1 :], self._board.noun)]
        if len(self._board.nodes) == 1 and shown and shown[0].is_mean and shown[0].text:
            return notes
        cursor = self._has_keys and self.selected and self.selected.key
        return [*notes, *table.draw(shown, width, self._glyphs, cursor)]

    def _brief(self, width: int, room: int) -> list[Line]:
        """As many findings as fit, with only the gravest of those that blame the same GPUs."""
        if len(whole := list(self._notes(width))) <= room:
            return whole
        alerts, gaps = self._board.alerts, self._gaps()
        where = "f shows all" if self._has_keys else "a larger window shows more"
        if not alerts:
            return [*whole[: room - 1], [(f"  ... {where}", "")]]
        alike = grouped((one.suspects or one.gpus, one) for one in alerts).values()
        shown = [its[0] for its in alike][: max(1, (room - 1) // 2)]
        left = [count(len(alerts) - len(shown), "more finding")] * (len(alerts) > len(shown))
        left += ["not all could be judged"] * bool(gaps)
        lines: list[Line] = []
        each = (room - bool(left)) // len(shown) - 1
        for alert in shown:
            advice = _wrapped(f"Next: {alert.advice}", width, each // 2) if each > 2 else []
            lines.append(self._heading(alert))
            lines += _wrapped(alert.evidence, width, max(1, each - len(advice))) + advice
        return [*lines, [(f"{capital(', and '.join(left))}; {where}.", "")]] if left else lines

    def _notes(self, width: int) -> Iterator[Line]:
        for alert in self._board.alerts:
            yield self._heading(alert)
            yield from _wrapped(alert.evidence, width)
            yield from _wrapped(f"Next: {alert.advice}", width)
        if gaps := self._gaps():
            yield [("Could not judge:", "bold")]
            yield from (line for gap in gaps for line in _wrapped(gap, width))
        elif not self._board.alerts:
            yield [("No findings.", "working")]

    def _heading(self, alert: Alert) -> Line:
        return [(alert.heading(len(self._board.nodes) > 1, self._board.noun), alert.severity)]

    def _gaps(self) -> list[str]:
        nodes = self._board.nodes.values()
        pairs = [(f"No readings: {node.problem}", node.name) for node in nodes if node.problem]
        pairs += [("No GPUs.", node.name) for node in nodes if not (node.problem or node.gpus)]
        pairs += [(text, node.name) for node in nodes for text in node.unchecked]
        return [
            f"{name_nodes(names)}: {text}" if len(nodes) > 1 else text
            for text, names in grouped(pairs).items()
        ]

    def _stack(self, answer: Answer | None, width: int) -> Iterator[Line]:
        if self.job_id is None:
            yield [("This row has no rank that you can see.", "")]
        elif answer is None or answer.job_id != self.job_id:
            yield [("Sampling the job's ranks, which takes about 5 s and pauses nothing...", "")]
        else:
            yield from _wrapped(why.verdict(answer), width, indent="")
            if rank := self._rank_in(answer):
                yield from _calls(rank)
            elif not answer.ranks and not self._board.job_id:
                yield [("Only a job's owner and root may see its stacks.", "")]
            yield []
            for group in answer.groups:
                yield [(f"{capital(why.names(group))}: {why.where(group[0])}", "")]
            advice = [f"Next: {text}"] if (text := why.advice(answer)) else []
            for sentence in *advice, *why.unchecked(answer):
                yield from _wrapped(sentence, width, indent="")

    def _rank_in(self, answer: Answer) -> Process | None:
        """The selected rank. If none was chosen, or a whole node, the oddest of those."""
        ranks, row = [one for group in answer.groups for one in group], self.selected
        if row and (self._chosen or row.is_late):
            pids = {one.sample.main.pid for one in row.ranks}
            ranks = [one for one in ranks if one.diagnosis.node == row.node and one.pid in pids]
        return ranks[0] if ranks else None


def _calls(rank: Process) -> Iterator[Line]:
    """The innermost frame first, with a mark on the user's own line."""
    found = rank.diagnosis
    busy = [one for one in rank.loaders if one.stack and not one.idle][:1]
    for name, task in (
        (f"{capital(who([found]))} on {found.node}", rank),
        *(("Its data loader", one) for one in busy),
    ):
        yield []
        yield [(f"{name}: {why.where(task)}", "bold")]
        for call in task.stack or ():
            is_own = bool(task.place) and call == (task.place and task.place.own)
            file = "/".join(call.file.split("/")[-3:]).lstrip("/")
            text = f"{'>' if is_own else ' '} {call.function}, {file}:{call.line}"
            yield [(text, "warning" * is_own)]


def _wrapped(text: str, width: int, most: int | None = None, indent: str = "  ") -> list[Line]:
    return [[(line, "")] for line in wrapped_lines(text, most, indent, max(20, width))]


def _clipped(line: Line, width: int) -> Iterator[tuple[str, str]]:
    for text, style in line:
        yield (text := printable(text)[:width]), style
        width -= len(text)

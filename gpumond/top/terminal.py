"""Shows the screen with curses, and reads the keys."""

import curses
import os
import signal
import sys
import time
from contextlib import suppress

from gpumond.model.errors import UserError
from gpumond.top.feed import Feed
from gpumond.top.screen import Screen
from gpumond.top.table import Line

KEY_MILLISECONDS, DRAW_SECONDS = 50, 0.5
_ESCAPE, _ENTER = 27, (10, 13, curses.KEY_ENTER, ord("s"))
_MOVES = {
    **dict.fromkeys((curses.KEY_UP, ord("k")), -1),
    **dict.fromkeys((curses.KEY_DOWN, ord("j")), 1),
    **{curses.KEY_PPAGE: -10, curses.KEY_NPAGE: 10},
    **{curses.KEY_HOME: -(10**6), curses.KEY_END: 10**6},
}
_COLOURS = {
    "working": curses.COLOR_GREEN,
    "busy": curses.COLOR_CYAN,
    "waiting": curses.COLOR_YELLOW,
    "warning": curses.COLOR_YELLOW,
    "critical": curses.COLOR_RED,
}


def can_draw() -> bool:
    """Whether there is a terminal with a keyboard, and a cursor that can be moved."""
    if not (os.isatty(0) and os.isatty(1)):
        return False
    for name in "LINES", "COLUMNS":  # with these, curses would not follow the window
        os.unsetenv(name)
    try:
        curses.setupterm(fd=1)
    except curses.error as error:
        raise UserError(f"cannot use this terminal ({error}); try TERM=xterm, or --once") from None
    return bool(curses.tigetstr("cup"))


def show(feed: Feed, screen: Screen) -> None:
    """Until the user quits, the terminal is gone, or the feed ends."""
    for number in signal.SIGHUP, signal.SIGTERM:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    window = curses.initscr()
    try:
        _run(window, feed, screen)
    finally:
        with suppress(curses.error):  # the terminal may be gone
            curses.endwin()


def _run(window: curses.window, feed: Feed, screen: Screen) -> None:
    curses.noecho()
    curses.cbreak()
    curses.set_escdelay(KEY_MILLISECONDS)
    window.keypad(True)
    window.timeout(KEY_MILLISECONDS)
    with suppress(curses.error):  # not every terminal can hide its cursor
        curses.curs_set(0)
    styles, due = _styles(), 0.0
    while os.isatty(0) and not feed.has_ended and (key := window.getch()) != ord("q"):
        _press(key, feed, screen)
        feed.pump(0)
        if key != curses.ERR or time.monotonic() >= due:
            if screen.page == "stack" and (job_id := screen.job_id):
                feed.look(job_id)
            height, width = window.getmaxyx()
            _draw(window, screen.lines(width, height, feed.answer), styles)
            due = time.monotonic() + DRAW_SECONDS


def _press(key: int, feed: Feed, screen: Screen) -> None:
    if key in _MOVES:
        screen.move(_MOVES[key])
    elif key in _ENTER:
        feed.answer = None
        screen.turn_to("stack")
    elif key == ord(" "):
        screen.fold()
    elif key == ord("f"):
        screen.turn_to("table" if screen.page == "findings" else "findings")
    elif key in (_ESCAPE, curses.KEY_LEFT, curses.KEY_BACKSPACE):
        screen.turn_to("table")


def _styles() -> dict[str, int]:
    styles = dict.fromkeys(("bold", "info", "warning", "critical"), curses.A_BOLD)
    styles["title"] = curses.A_REVERSE
    if not os.environ.get("NO_COLOR") and curses.has_colors():
        with suppress(curses.error):  # without its own background, no colour is safe to use
            curses.start_color()
            curses.use_default_colors()
            for pair, (name, colour) in enumerate(_COLOURS.items(), 1):
                curses.init_pair(pair, colour, -1)
                styles[name] = styles.get(name, 0) | curses.color_pair(pair)
    return styles


def _draw(window: curses.window, lines: list[Line], styles: dict[str, int]) -> None:
    window.erase()
    for number, line in enumerate(lines):
        with suppress(curses.error):  # the last cell of the window cannot be written
            window.move(number, 0)
            window.clrtoeol()  # wide characters may have run over from the line before
            for text, style in line:
                encoded = text.encode(window.encoding, "backslashreplace")
                window.addstr(encoded.decode(window.encoding), styles.get(style, 0))
    window.refresh()

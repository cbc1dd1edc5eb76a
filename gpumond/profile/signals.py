"""Passes signals on to a program, so that it gets each once, and its end on to our parent."""

import os
import resource
import select
import signal
import sys
from contextlib import suppress

AWAITED = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGTTIN, signal.SIGTTOU}
_SPREAD_SECONDS = 0.1  # in which one signal reaches all of a job's processes, sent one by one
_STALE_SECONDS = 2.0  # a signal that the witness is not asked about in this time went to it alone
_ANSWER_SECONDS = 5.0  # a witness that takes longer is stopped or stuck

# It keeps its signals blocked. Asked for a number, it takes that signal and says if there was one.
_WITNESS = f"""
import os, select, signal
pending = set()
while True:
    if select.select([0], [], [], {_STALE_SECONDS})[0]:
        if not (number := os.read(0, 1)):
            break
        os.write(1, bytes([bool(signal.sigtimedwait(number, {_SPREAD_SECONDS}))]))
        pending.clear()
    else:
        for stale in pending:
            signal.sigtimedwait([stale], 0)
        pending = signal.sigpending()
"""


class Witness:
    """Tells whether a signal went to the whole process group or job, and so to the program too.

    Forwarding a second SIGINT or SIGTERM would interrupt its checkpoint. A signal does not say who
    else got it, so we keep a child and ask whether it got the same. That is not a fork of ours, or
    a signal sent to gpumond by name would seem to have gone to all. Its arguments are the
    program's, so that one sent by command line (`pkill -f`) reaches both or neither.
    """

    def __init__(self, command: list[str]) -> None:
        self._pid = 0
        with suppress(OSError):  # with no witness, every signal is forwarded
            questions, self._questions = os.pipe()  # closes if we are killed, which ends it
            self._answers, answers = os.pipe()
            python = os.path.realpath(sys.executable)
            self._pid = os.posix_spawn(
                python,
                [python, "-I", "-S", "-c", _WITNESS, *command],
                {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, questions, 0),
                    (os.POSIX_SPAWN_DUP2, answers, 1),
                    (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
                ],
                setsigmask=signal.valid_signals(),
            )
            os.close(questions)
            os.close(answers)

    def received(self, number: int) -> bool:
        if not self._pid:
            return False
        answered = select.poll()
        answered.register(self._answers)
        with suppress(OSError):
            os.write(self._questions, bytes([number]))
            if answered.poll(_ANSWER_SECONDS * 1000) and (answer := os.read(self._answers, 1)):
                return bool(answer[0])
        self.end()
        return False

    def end(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
            self._pid = 0


def forward_until_exit(program: int, witness: Witness) -> int:
    """Returns the program's wait status. AWAITED must be blocked."""
    while not (ended := os.waitpid(program, os.WNOHANG))[0]:
        got = signal.sigwaitinfo(AWAITED)
        number = got.si_signo
        if number == signal.SIGCHLD or got.si_pid == os.getpid():  # as from a write of ours
            continue
        with suppress(OSError):
            if not witness.received(number) or os.getpgid(program) != os.getpgid(0):
                os.kill(program, number)
            elif number < signal.SIGRTMIN and signal.sigtimedwait([number], 0):
                # `timeout` signals us and then the group. To the program that is one signal.
                witness.received(number)
        if number == signal.SIGTSTP and signal.SIGCONT not in signal.sigpending():
            _take(number)
    return ended[1]


def end_like(status: int) -> int:
    """Returns the exit code in a wait status, or dies of the signal in it."""
    if not os.WIFSIGNALED(status):
        return os.WEXITSTATUS(status)
    number = os.WTERMSIG(status)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the program's core is the one to keep
    with suppress(OSError):  # SIGKILL's action cannot be set
        signal.signal(number, signal.SIG_DFL)
    _take(number)
    return 128 + number


def _take(number: int) -> None:
    """Lets a signal have its effect on us."""
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, {number} & AWAITED)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)

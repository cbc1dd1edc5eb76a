"""Keeps a task running on each node, and gives what they send to the board."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec

from gpumond.analysis.why import Answer
from gpumond.jobs.scheduler import RunningJob
from gpumond.model.job import NODE_FAILED
from gpumond.stacks import wire
from gpumond.stacks.step import Step, numbered
from gpumond.top.board import Board
from gpumond.top.update import LOOK, MARK, PATIENCE_SECONDS, Update

BEAT_SECONDS = 3.0
LOOK_SECONDS = 15.0
STRAGGLE_SECONDS = 20.0  # for the other nodes to start, after the first; under a task's patience


class ThisNode:
    """A RunningJob for what needs no scheduler: the whole node, or a launcher on it."""

    node_noun, at_once, start_seconds = "node", 1, 0.0
    indexes: Mapping[str, int] = {}

    def __init__(self, job_id: str) -> None:
        self.id, self.nodes = job_id, [os.uname().nodename.partition(".")[0]]

    def run(self, command: Callable[[str], Sequence[str]]) -> Iterator["subprocess.Popen[bytes]"]:
        yield subprocess.Popen(
            command(self.id),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",  # so that no file of the user's is imported in place of a library
            start_new_session=True,
        )


class Feed:
    def __init__(self, job: RunningJob, board: Board, state_dir: str = "", demo: str = "") -> None:
        self._job, self.board = job, board
        self._is_local = isinstance(job, ThisNode)
        self._arguments = job.nodes[0] if self._is_local else "", state_dir, demo
        self._looks = wire.Receiver()
        self._wanted: str | None = None  # the job whose stacks are on their way
        self._asked_at: float | None = None
        self.answer: Answer | None = None
        self._beat_at = 0.0
        self._start()

    @property
    def has_ended(self) -> bool:
        return self._step.has_ended

    def look(self, job_id: str) -> None:
        """Asks for a job's stacks, unless we have them or some are on their way."""
        if self._wanted is None and not (self.answer and self.answer.job_id == job_id):
            self._wanted, self.answer, self._asked_at = job_id, None, None

    def pump(self, seconds: float) -> None:
        """Call it often: the tasks end by themselves once it is no longer called."""
        if time.monotonic() - self._beat_at >= PATIENCE_SECONDS - BEAT_SECONDS:
            self._restart()  # we were suspended, or the terminal took no output
        if time.monotonic() - self._beat_at >= BEAT_SECONDS:
            self._beat_at = time.monotonic()
            self._step.tell("")
        for line in self._step.read(seconds):
            self._take(line)
        now = time.monotonic()
        missing = [node for node in self._job.nodes if node not in self._heard]
        if missing and self._heard:
            self._leave_out(missing, now)
        elif self.has_ended:
            self.board.give_up(missing, self._step.error or "its task ended without an answer")
        self.board.judge(now)
        if self._wanted is not None and not missing:  # until then, it may not reach the tasks
            self._follow_look(self._wanted, now)

    def close(self) -> None:
        self._step.close()

    def _start(self) -> None:
        self._updates = wire.Decoder(MARK, msgspec.json.Decoder(Update).decode)
        self._heard: dict[str, float] = {}  # when each node first answered
        self._failed: dict[str, str] = {}
        self._asked_at = None
        self._step = Step(self._job, "gpumond.top.task", *self._arguments)
        self._beat_at = time.monotonic()

    def _restart(self) -> None:
        self.close()
        self._start()

    def _take(self, line: str) -> None:
        if not (self._updates.take(line) or self._looks.take(line)):
            self._step.overhear(line)
        for node in [*self._updates.received, *self._updates.unread]:
            problem = self._updates.unread.pop(node, None)
            update = self._updates.received.pop(node, Update(None, problem=problem))
            if problem and line.startswith(NODE_FAILED):
                self._failed[node] = self._looks.unread[node] = problem
            if node in self._job.nodes:
                self._heard.setdefault(node, time.monotonic())
                self.board.take(node, update, time.monotonic())

    def _leave_out(self, missing: list[str], now: float) -> None:
        """While one task has not started, a scheduler may pass no input on to the others."""
        waited = now - min(self._heard.values())
        if self.has_ended or waited >= STRAGGLE_SECONDS + self._job.start_seconds:
            self.board.give_up(missing, self._step.error or "its task did not start")
            self._job.nodes = [node for node in self._job.nodes if node in self._heard]
            self._restart()

    def _follow_look(self, job_id: str, now: float) -> None:
        if self._asked_at is None:
            self._looks, self._asked_at = wire.Receiver(), now
            self._looks.unread |= self._failed
            self._step.tell(f"{LOOK} {job_id}")
        if self._looks.has_heard(self._job.nodes) or now - self._asked_at >= LOOK_SECONDS:
            looks, unanswered = self._looks.outcome(self.board.nodes, "no answer in time")
            looks, noun = numbered(self._job, looks), self._job.node_noun
            self._wanted = None
            self.answer = Answer(job_id, looks, unanswered, not self._is_local, noun)
            self.board.take_answer(self.answer, now)

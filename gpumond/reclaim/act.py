"""One run: looks at each troubled job, and warns its owner or ends it."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpumond.history.prometheus.stops import NodeView, Views
from gpumond.jobs.scheduler import Scheduler
from gpumond.model.errors import UserError
from gpumond.model.job import ScheduledJob, parse_launcher_id
from gpumond.model.workload import is_workload
from gpumond.reclaim import mail, records, words
from gpumond.reclaim.decide import FRESH_SECONDS, Case, Decision, decide
from gpumond.reclaim.policy import Policy

LIMIT_SECONDS = 3600.0  # most_ended holds for this long, or a timer would end a few on each run
KEEP_SECONDS = 31 * 86400.0  # longer than any notice
RETRY_SECONDS = 86400.0  # for a letter that could not be sent
POLL_SECONDS = 2.0


def _not_a_case(job_id: str, views: list[NodeView]) -> str | None:
    """Why the scheduler is not even asked about a job."""
    if is_workload(job_id):
        return "reclaim does not handle Kubernetes workloads"
    if all(view.simulated for view in views):
        return "its readings are simulated"
    if parse_launcher_id(job_id) is not None:
        return "no scheduler started it"
    if not any(view.stop for view in views):
        return "its GPUs are not all known to have stopped"
    return None


class Reclaimer:
    def __init__(
        self, policy: Policy, scheduler: Scheduler, look: Callable[[], Views], folder: Path
    ) -> None:
        self._policy, self._scheduler, self._look, self._folder = policy, scheduler, look, folder
        self._state = state = records.load(folder)
        now = time.time()
        state.ended = [at for at in state.ended if now - at < LIMIT_SECONDS]
        state.warnings = [one for one in state.warnings if now - one.time < KEEP_SECONDS]
        state.unsent = [one for one in state.unsent if now - one.time < RETRY_SECONDS]
        self.needs_operator = False

    def run(self, apply: bool) -> Iterator[str]:
        """Yields a line for each job. Without `apply` it sends, writes and ends nothing."""
        if apply:
            yield from self._send_unsent()
        views = self._look()
        jobs: dict[str, ScheduledJob] = {}
        for job_id, own in views.items():
            if not any(view.findings for view in own):
                continue
            if why := _not_a_case(job_id, own):
                yield f"job {job_id}: left alone, as {why}"
            elif job := self._scheduler.describe(job_id):
                jobs[job.name] = job
            else:
                yield f"job {job_id}: left alone, as {self._scheduler.name} does not list it"
        decisions = [self._decide(job, views) for job in jobs.values()]
        for one in sorted(decisions, key=lambda one: -one.case.seconds if one.case else 0):
            yield words.line(one, self._carry_out(one, apply))
            if apply and one.step == "end":
                yield from self._send_unsent()

    def _decide(self, job: ScheduledJob, views: Views) -> Decision:
        return decide(job, views, self._policy, self._state.warnings, time.time())

    def _carry_out(self, decision: Decision, apply: bool) -> str:
        step, case = decision.step, decision.case
        if step != "warn" and step != "end":
            return words.left_alone(decision, step)
        assert case
        if step == "warn":
            return self._warn(decision, case) if apply else "would warn its owner"
        if len(self._state.ended) >= self._policy.most_ended:
            self.needs_operator = True
            return words.left_alone(decision, "too_many")
        if apply:
            return self._end(self._last_look(decision, case))
        self._state.ended.append(time.time())
        return f"would {case.ending} it"

    def _warn(self, decision: Decision, case: Case) -> str:
        deadline = time.time() + case.limits.notice
        try:
            mail.send(self._policy.mail, words.warning(decision, case, deadline, time.time()))
        except UserError as error:
            return self._failed("warn", decision, error)
        self._log("warn", "done", decision)
        run = decision.job.run
        warned = records.Warned(run, case.trouble, case.ending, case.since, time.time(), deadline)
        self._state.warnings = [*(one for one in self._state.warnings if one.run != run), warned]
        records.save(self._folder, self._state)
        return "warned its owner"

    def _last_look(self, first: Decision, case: Case) -> Decision:
        """Waits for a newer check from every node, and then asks the scheduler again."""
        deadline = time.monotonic() + FRESH_SECONDS
        while True:
            again = self._decide(first.job, views := self._look())
            if again.step != "end" or not again.case:
                return again
            old = [n for n, s in again.case.stops.items() if s.checked <= case.stops[n].checked]
            if not old:
                break
            if time.monotonic() > deadline:
                return again._replace(step="no_newer_data", nodes=old)
            time.sleep(POLL_SECONDS)
        job = self._scheduler.describe(first.job.parts[0].id)
        return self._decide(job, views) if job == first.job else again._replace(step="changed")

    def _end(self, decision: Decision) -> str:
        step, case, warned = decision.step, decision.case, decision.warned
        if step != "end":
            return words.left_alone(decision, "changed" if step == "warn" else step)
        assert case and case.ending and warned
        # Both come first: nothing is ended without a record, and a crash still counts.
        self._log(case.ending, "begun", decision)
        self._state.ended.append(time.time())
        records.save(self._folder, self._state)
        try:
            self._scheduler.end(decision.job, case.ending)
        except UserError as error:
            return self._failed(case.ending, decision, error)
        self._state.unsent.append(words.ended(decision, case, warned.time, time.time()))
        records.save(self._folder, self._state)
        self._log(case.ending, "done", decision)
        return f"{words.DONE[case.ending]} it"

    def _send_unsent(self) -> Iterator[str]:
        for letter in list(self._state.unsent):
            try:
                mail.send(self._policy.mail, letter)
            except UserError as error:
                self.needs_operator = True
                yield f"{letter.user} is not yet told ({letter.subject}): {error}"
            else:
                self._state.unsent.remove(letter)
                records.save(self._folder, self._state)

    def _failed(self, action: str, decision: Decision, error: UserError) -> str:
        self.needs_operator = True
        self._log(action, "failed", decision, error=str(error))
        return f"could not {action} {'its owner' if action == 'warn' else 'it'}: {error}"

    def _log(self, action: str, outcome: str, decision: Decision, **more: str) -> None:
        job, case = decision.job, decision.case
        assert case
        entry = {
            "time": round(time.time()),
            "action": action,
            "outcome": outcome,
            **more,
            "job": job._asdict() | {"parts": [part._asdict() for part in job.parts]},
            "trouble": case.trouble,
            "seconds": case.seconds,
            "warn_after": float(case.limits.warn_after),
            "end_after": case.limits.end_after and float(case.limits.end_after),
            "warned": decision.warned and round(decision.warned.time),
            "nodes": {node: stop._asdict() for node, stop in case.stops.items()},
        }
        records.log(self._folder, entry)

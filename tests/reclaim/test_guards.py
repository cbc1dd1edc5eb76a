"""A job that is due is ended, and each guard alone prevents that."""

import json
from types import SimpleNamespace

import msgspec
import pytest

from gpumond.history.prometheus.stops import NodeView
from gpumond.model.errors import UserError
from gpumond.model.job import JobPart, ScheduledJob
from gpumond.model.stop import Stop
from gpumond.reclaim import act, policy, records
from tests.support.daemon import free_port
from tests.support.mail import mail_server

START = 1_000_000
POLICY = """
[mail]
sender = "gpumond@example.org"
domain = "example.org"
host = "127.0.0.1"
port = {port}
[exempt]
users = ["root"]
accounts = ["Bench"]
qos = ["deadline"]
partitions = ["debug"]
[[rule]]
partitions = ["train"]
qos = ["low"]
accounts = ["physics"]
hang = {{ warn_after = "10m", end_after = "30m", action = "requeue-or-cancel" }}
[[rule]]
partitions = ["train"]
hang = {{ warn_after = "10m", end_after = "30m", action = "requeue" }}
idle = {{ warn_after = "10m", end_after = "30m", action = "cancel" }}
"""


class Site:
    """It is the clock, Prometheus and the scheduler. Its jobs have hung since they started."""

    name = "Rota"

    def __init__(self, folder, rules, mails):
        self.folder, self.policy, self.mails = folder, rules, mails
        self.now = START + 600
        self.jobs, self.views, self.ended = {}, {}, []
        self.during_last_look = lambda: None
        self.add("7")

    def add(self, job_id):
        part = JobPart(job_id, ("n1", "n2"), "train", "normal", "physics")
        self.jobs[job_id] = ScheduledJob(job_id, "ada", 1000, "running", START, 0, True, (part,))
        stop = Stop(START, 0, START)
        self.views[job_id] = [NodeView(n, False, "ada", {"hang"}, stop) for n in part.nodes]

    def job(self, **changes):
        self.jobs["7"] = self.jobs["7"]._replace(**changes)

    def part(self, **changes):
        self.job(parts=(self.jobs["7"].parts[0]._replace(**changes),))

    def node(self, at=1, **changes):
        self.views["7"][at] = self.views["7"][at]._replace(**changes)

    def stop(self, **changes):
        self.node(stop=self.views["7"][1].stop._replace(**changes))

    def look(self):
        def checked(stop):
            return stop and stop._replace(checked=stop.checked or self.now)

        return {
            job_id: [view._replace(stop=checked(view.stop)) for view in views]
            for job_id, views in self.views.items()
        }

    def sleep(self, seconds):
        self.now += seconds
        self.during_last_look()

    def describe(self, job_id):
        return self.jobs.get(job_id)

    def end(self, job, how):
        self.ended.append((job.name, how))
        del self.jobs[job.name], self.views[job.name]

    def run(self, after=0, apply=True):
        self.now += after
        self.reclaimer = act.Reclaimer(self.policy, self, self.look, self.folder)
        return "\n".join(self.reclaimer.run(apply))

    def change(self, **changes):
        self.policy = msgspec.structs.replace(self.policy, **changes)

    def subjects(self):
        return [mail["Subject"] for _, mail in self.mails]

    def log(self):
        return list(map(json.loads, (self.folder / records.LOG).read_text().splitlines()))


@pytest.fixture(scope="module")
def relay():
    with mail_server(mails := []) as address:
        yield address.partition(":")[2], mails


@pytest.fixture
def site(tmp_path, monkeypatch, relay):
    port, mails = relay
    mails.clear()
    (path := tmp_path / "policy.toml").write_text(POLICY.format(port=port))
    site = Site(tmp_path, policy.load(path), mails)
    clock = SimpleNamespace(time=lambda: site.now, monotonic=lambda: site.now, sleep=site.sleep)
    monkeypatch.setattr(act, "time", clock)
    return site


@pytest.fixture
def due(site):
    assert site.run() == "job 7 of ada, hung for 10 min: warned its owner"
    site.now += 1200
    return site


def test_it_warns_once_then_ends_tells_and_logs(site):
    assert "too soon" in site.run(after=-1)
    assert "warned its owner" in site.run(after=1)
    assert "still has time" in site.run(after=1199)
    site.stop(stacks="saved")
    assert site.run(after=1).endswith(": requeued it")
    assert site.ended == [("7", "requeue")] and not site.reclaimer.needs_operator
    assert site.subjects() == [
        "Job 7 is hung, and will be requeued",
        "Job 7 was requeued, as it was hung",
    ]
    recipients, mail = site.mails[1]
    assert recipients == ["ada@example.org"] and "stacks were saved on n2" in mail.get_content()
    steps = [(entry["action"], entry["outcome"]) for entry in site.log()]
    assert steps == [("warn", "done"), ("requeue", "begun"), ("requeue", "done")]
    last = site.log()[-1]
    assert (last["version"], last["warned"], last["job"]["user"]) == (1, START + 600, "ada")
    assert last["nodes"]["n2"]["since"] == START and last["seconds"] >= 1800


def idle(site, *nodes):
    for at in range(2):
        site.node(at, findings={"idle_allocation"} if at in nodes else set())


GUARDS = {
    "suspended": (lambda s: s.job(state="suspended"), "it is suspended"),
    "gone": (lambda s: s.jobs.clear(), "Rota does not list it"),
    "exempt user": (lambda s: s.job(user="root"), "exempt"),
    "exempt account": (lambda s: s.part(account="bench"), "exempt"),
    "exempt qos": (lambda s: s.part(qos="deadline"), "exempt"),
    "exempt partition": (lambda s: s.part(partition="debug"), "exempt"),
    "no rule": (lambda s: s.part(partition="other"), "no one rule"),
    "silent node": (lambda s: s.views["7"].pop(), "no data on it from n2"),
    "foreign node": (lambda s: s.part(nodes=("n1",)), "does not list n2"),
    "two of a name": (lambda s: s.views["7"].append(s.views["7"][1]), "two targets"),
    "simulated": (lambda s: s.node(simulated=True), "n2 are simulated"),
    "works or unknown": (lambda s: s.node(stop=None), "on n2 some of its GPUs work"),
    "stale": (lambda s: s.stop(checked=s.now - 121), "from n2 is stale"),
    "clock ahead": (lambda s: s.stop(checked=s.now + 60), "from n2 is stale"),
    "another's data": (lambda s: s.node(user="bob"), "another run or job"),
    "an earlier job's data": (lambda s: s.job(start=START + 100), "another run or job"),
    "idle on one node": (lambda s: idle(s, 0), "not all its nodes"),
    "checkpoint": (
        lambda s: s.stop(quiet_since=s.now - 290, sign="dirty_pages"),
        "checkpoint on n2 (pages waited",
    ),
    "no evidence": (lambda s: s.stop(quiet_since=s.now, sign="unknown"), "cannot see whether"),
    "just begun to look": (lambda s: s.stop(quiet_since=s.now - 10), "too soon"),
    "stacks": (lambda s: s.stop(stacks="pending"), "not saved its stacks on n2"),
    "limit of none": (lambda s: s.change(most_ended=0), "most_ended"),
}
NEW_WARNING = {
    "requeued": lambda s: s.job(restarts=1),
    "reused id": lambda s: s.job(start=START - 500),
    "another owner": lambda s: s.job(uid=1001),
    "it worked meanwhile": lambda s: s.stop(since=START + 700),
    "now idle": lambda s: idle(s, 0, 1),
    "now to be cancelled": lambda s: (s.part(qos="low"), s.job(requeueable=False)),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_spares_a_job_that_is_due(due, guard):
    change, reason = GUARDS[guard]
    change(due)
    assert reason in due.run()
    assert not due.ended and len(due.mails) == 1


@pytest.mark.parametrize("change", NEW_WARNING)
def test_a_warning_is_for_one_run_one_stop_and_one_action(due, change):
    NEW_WARNING[change](due)
    assert due.run().endswith("warned its owner") and not due.ended
    assert "still has time" in due.run(after=1199)
    due.run(after=1)
    assert len(due.ended) == 1


@pytest.mark.parametrize(
    "change",
    [
        *(change for name, (change, _) in GUARDS.items() if name != "limit of none"),
        *NEW_WARNING.values(),
        lambda s: s.part(account="chemistry"),
    ],
)
def test_the_last_look_sees_any_change(due, change):
    due.during_last_look = lambda: change(due)
    assert "left alone" in due.run() and not due.ended


def test_the_last_look_needs_newer_data_from_every_node(due):
    due.stop(checked=due.now + 20)
    assert "no newer data came from n2" in due.run() and not due.ended


def test_a_late_warning_gives_the_whole_notice_and_a_shorter_policy_keeps_the_promise(site):
    assert "warned" in site.run(after=9000)
    hasty = policy.Limits(policy.Seconds(10), policy.Seconds(20), "requeue")
    site.change(rule=(policy.Rule(hang=hasty),))
    assert "still has time" in site.run(after=1199)
    assert "requeued" in site.run(after=1)


@pytest.mark.parametrize("times", [(1700, 2000), (100, 1800)])
def test_a_later_end_or_a_longer_notice_counts_at_once(due, times):
    patient = policy.Limits(*map(policy.Seconds, times), "requeue")
    due.change(rule=(policy.Rule(hang=patient),))
    assert "still has time" in due.run()


@pytest.mark.parametrize("fault", ["no server", "no settings", "no address"])
def test_a_warning_that_was_not_delivered_does_not_count(site, fault):
    if fault == "no address":
        site.job(user="ada@elsewhere.example\nBcc: x", uid=0)
        site.views["7"] = [view._replace(user="") for view in site.views["7"]]
    else:
        closed = msgspec.structs.replace(site.policy.mail, port=free_port())
        site.change(mail=closed if fault == "no server" else None)
    for _ in range(2):
        assert "could not warn its owner" in site.run(after=5000)
    assert site.reclaimer.needs_operator and not site.ended and not site.mails


def test_without_apply_nothing_is_sent_written_or_ended(site):
    assert site.run(apply=False).endswith("would warn its owner")
    assert not site.mails and [path.name for path in site.folder.iterdir()] == ["policy.toml"]
    site.run()
    before = records.load(site.folder)
    assert site.run(after=1200, apply=False).endswith("would requeue it")
    assert not site.ended and len(site.mails) == 1 and records.load(site.folder) == before


def test_the_shipped_policy_ends_nothing(site):
    site.change(rule=policy.SHIPPED.rule)
    site.run()
    assert "its rule ends nothing" in site.run(after=20 * 86400)
    assert site.subjects() == ["Job 7 is hung"] and not site.ended


def test_a_job_that_cannot_be_requeued_is_cancelled_only_where_the_rule_says_so(site):
    site.job(requeueable=False)
    site.run()
    assert "cannot be requeued" in site.run(after=1200)
    site.part(qos="low")
    site.run()
    site.run(after=1200)
    assert site.ended == [("7", "cancel")]


def test_of_many_hangs_few_are_ended_even_over_several_runs(site):
    for job_id in range(10, 19):
        site.add(str(job_id))
    site.run()
    assert site.run(after=1200, apply=False).count("would requeue") == 3
    assert site.run().count("the fabric or the file system") == 7
    site.run(after=300)
    assert len(site.ended) == 3 and site.reclaimer.needs_operator
    site.run(after=3600)
    assert len(site.ended) == 6


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({}, "requeued it"),
        ({"nodes": ("n1", "n2", "cpu1")}, "no data on it from cpu1"),
        ({"partition": "debug"}, "exempt"),
        ({"qos": "low"}, "no one rule"),
    ],
)
def test_a_heterogeneous_job_is_judged_as_a_whole(site, other, said):
    site.add("8")
    site.job(parts=(*site.jobs["7"].parts, site.jobs["8"].parts[0]._replace(**other)))
    site.jobs["8"] = site.jobs["7"]
    site.run()
    [line] = site.run(after=1200).splitlines()
    assert said in line and len(site.ended) == (not other)


def test_a_refusal_is_logged_and_the_owner_is_not_told_of_an_end(due):
    def refuse(job, how):
        raise UserError("Access denied")

    due.end = refuse
    assert due.run().endswith("could not requeue it: Access denied")
    assert due.log()[-1]["error"] == "Access denied" and len(due.mails) == 1


def test_nothing_is_ended_without_a_record(due):
    (due.folder / records.LOG).unlink()
    (due.folder / records.LOG).mkdir()
    with pytest.raises(OSError):
        due.run()
    assert not due.ended


def test_an_owner_who_could_not_be_told_is_told_later(due):
    mail = due.policy.mail
    due.change(mail=msgspec.structs.replace(mail, port=free_port()))
    assert "ada is not yet told" in due.run()
    due.change(mail=mail)
    due.run(after=300)
    due.run(after=300)
    assert due.subjects()[1:] == ["Job 7 was requeued, as it was hung"]


def test_a_second_run_at_once_is_refused(tmp_path):
    with (
        records.locked(tmp_path),
        pytest.raises(UserError, match="another `gpumond reclaim"),
        records.locked(tmp_path),
    ):
        pass


@pytest.mark.parametrize(("text", "said"), [("{", "remove it"), ('{"version": 2}', "not 2")])
def test_records_that_cannot_be_read_stop_the_run(due, text, said):
    (due.folder / records.STATE).write_text(text)
    with pytest.raises(UserError, match=said):
        due.run()

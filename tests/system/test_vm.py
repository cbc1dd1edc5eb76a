"""The unit, unchanged, on a node with real systemd, Slurm and cgroups. Only the GPUs are stand-ins.

The tests share one machine, and each but the last leaves it healthy and without jobs.
"""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from gpumond import __version__
from tests.support.daemon import samples, wait_for
from tests.support.prometheus import ROOT
from tests.support.standin import uuid
from tests.support.vm import disk
from tests.support.vm.machine import QEMU, SECONDS, Machine

pytestmark = [pytest.mark.system, pytest.mark.alone]

CONFIG = "/etc/gpumond/config.toml"
# Under emulation it takes much of the CPU. It sources this, as does the epilog, which has a job.
NO_HEALTH_CHECK = """'[ -n "$SLURM_JOB_ID" ] || exit 0'"""
UNCONTAINED_ECC = 95  # an XID that calls for a reset
ERROR, WARNING, INFO = 3, 4, 6
MIB = 2**20
TRAIN = "usr/local/share/train.py"


class Node(Machine):
    def ready(self):
        self.wait("curl -sSf 127.0.0.1:9466/readyz; sinfo -h -o %T | grep -x idle")

    def until(self, condition):
        return wait_for(condition, SECONDS)

    def get(self, path):
        return self.wait(f"sleep 0.5; curl -sSf 127.0.0.1:9466{path}")

    def status(self):
        return json.loads(self.get("/api/v1/status"))

    def job(self, job_id):
        return next((job for job in self.status()["jobs"] if job["job_id"] == job_id), {})

    def samples(self, name):
        return samples(self.get("/metrics"), name)

    def unit(self, name):
        return self.run(f"systemctl show --value -p {name} gpumond")

    def logged(self, text, priority):
        """Waits for such a line of the running daemon, at just that priority."""
        daemon = f"_SYSTEMD_INVOCATION_ID={self.unit('InvocationID')}"
        return self.wait(f"journalctl -o cat {daemon} PRIORITY={priority} | grep '{text}'")

    def submit(self, user, gpus, command="burn", options=""):
        sbatch = f"sbatch --parsable --gres=gpu:{gpus} {options} --wrap '{command}'"
        return self.run(f"cd ~{user}; sudo -u {user} {sbatch}")

    def finish(self, user, job_id):
        self.run(f"touch ~{user}/{job_id}.stop")
        self.until(lambda: self.job(job_id)["end"])

    def as_user(self, user, command):
        return self.attempt(f"cd ~{user}; sudo -u {user} {command}")[1]

    def raise_xid(self, gpu):
        self.run(f"gpuset {gpu} xid={UNCONTAINED_ECC} xids=1")
        self.logged(f'{uuid(gpu)}.*"XID"', WARNING)

    def restart_by(self, script):
        before = self.unit("InvocationID")
        self.run(script)
        self.until(lambda: self.unit("InvocationID") != before)
        self.wait("systemctl is-active gpumond")


@pytest.fixture(scope="module")
def machine(debian, packages):
    assert shutil.which(QEMU), f"{QEMU} is not installed"
    with tempfile.TemporaryDirectory() as folder:  # 1 GB, so it is not left for pytest to keep
        disk.build(Path(folder), debian, next(packages.glob("*_amd64.deb")))
        node = Node(Path(folder))
        try:
            node.boot()
            yield node
        finally:
            node.power_off()


def journal(node):
    return node.run("journalctl --no-hostname --cursor-file /run/cursor -o short-monotonic")


@pytest.fixture(scope="module")
def upgrade(machine):
    """Installs the package over release 0.2 during a job. Returns the status before and after."""
    try:
        machine.ready()
        machine.run(f"echo '# our site' >>{CONFIG}; cp {CONFIG} site.toml")
        job = machine.submit("alice", 1)
        machine.until(lambda: machine.job(job).get("energy_joules"))
        before = machine.status()
        machine.run(f"umask 027; {disk.manual('A node')[0].splitlines()[0]}")
        # The saved account is served at once, and its GPUs once the driver has been opened.
        machine.until(lambda: machine.job(job).get("gpus"))
        after = machine.status()
        machine.finish("alice", job)
        machine.ready()
    finally:
        print(journal(machine))
    return before, after


@pytest.fixture(scope="module")
def started(machine, upgrade):
    return machine


@pytest.fixture
def node(started):
    yield started
    print(journal(started))  # pytest shows it if the test has failed


def assert_host_usage(node, job):
    """`hog` holds 64 MiB, and has written a file of twice that size."""

    def value(name):
        found = node.samples(f"gpumond_job_{name}")
        return next((one.value for one in found if one.labels["job_id"] == job), 0)

    spent = float(node.wait(f"grep . ~alice/{job}.cpu"))
    node.until(lambda: value("cpu_seconds_total") >= spent)
    node.until(lambda: value("host_memory_used_bytes") >= 64 * MIB)
    usage = node.job(job)
    assert usage["host_memory_source"] == "cgroup"
    assert usage["host_memory_used_bytes"] <= usage["host_memory_peak_bytes"] < 128 * MIB
    assert value("host_memory_limit_bytes") == 300 * MIB and value("cpus") == 1
    assert usage["cpu_seconds"] <= node.status()["time"] - usage["start"] + 30  # seen a bit late


def assert_attribution(node, cgroup):
    """Each job holds GPUs that it never opens, and sees only its own."""
    alice = node.submit("alice", 1, "hog & burn", "--mem 300")
    node.until(lambda: node.job(alice))
    bob = node.submit("bob", 2, "burn & gpumond status --json >~/seen.json; wait")

    def holders():
        series = [one.labels for one in node.samples("gpumond_gpu_job_info")]
        return {(labels["gpu"], labels["job_id"], labels["user"]) for labels in series}

    node.until(lambda: holders() == {("0", alice, "alice"), ("1", bob, "bob"), ("2", bob, "bob")})

    def users():
        processes = [gpu["processes"] or () for gpu in node.status()["gpus"]]
        return [[(one["job_id"], one["user"]) for one in of_gpu] for of_gpu in processes]

    node.until(lambda: users() == [[(alice, "alice")], [(bob, "bob")], [], []])
    gpus = node.status()["gpus"]
    assert [gpu["free"] for gpu in gpus] == [False, False, False, True]

    pid = gpus[1]["processes"][0]["pid"]
    node.run(f"grep -E '{cgroup}/job_{bob}/' /proc/{pid}/cgroup")
    seen = json.loads(node.wait("python3 -m json.tool ~bob/seen.json"))
    assert [(gpu["uuid"], gpu["job_ids"]) for gpu in seen["gpus"]] == [
        (uuid(1), [bob]),
        (uuid(2), [bob]),
    ]

    # With no daemon to ask, the driver itself shows a job only the GPUs that its cgroup allows.
    inside = f"sudo -u bob srun --chdir /tmp --jobid {bob} --overlap"
    assert "not permitted" in node.attempt(f"{inside} cat /dev/nvidia0")[1]
    # Under emulation on a busy machine, the driver can take longer to open than `status` waits.
    seen = json.loads(node.wait(f"{inside} gpumond status --json --state-dir /nowhere 2>/dev/null"))
    assert [gpu["uuid"] for gpu in seen["gpus"]] == [uuid(1), uuid(2)]

    assert_host_usage(node, alice)
    node.finish("alice", alice)
    ended = node.job(alice)
    assert ended["cpu_seconds"] and ended["host_memory_peak_bytes"] >= 64 * MIB
    assert ended["host_memory_used_bytes"] is None
    node.finish("bob", bob)
    node.run("rm ~bob/seen.json")
    node.until(lambda: all(gpu["free"] for gpu in node.status()["gpus"]))


def test_the_package_replaces_the_release_during_a_job(node, upgrade):
    assert [status["version"] for status in upgrade] == ["0.2.0", __version__]
    [before], [after] = (status["jobs"] for status in upgrade)
    assert (after["job_id"], after["gpus"]) == (before["job_id"], before["gpus"])
    assert after["start"] == pytest.approx(before["start"], abs=2) and not after["partial"]
    assert after["energy_joules"] >= before["energy_joules"] > 0
    node.run(f"cmp site.toml {CONFIG}; systemctl is-enabled gpumond")
    node.run("id gpumond-stacks")
    assert node.as_user("alice", "/usr/bin/gpumond --version") == f"gpumond {__version__}"


def test_the_unit_starts_unchanged_and_unprivileged(node):
    unit = (ROOT / "systemd/gpumond.service").read_text().strip()
    assert node.run("systemctl cat gpumond | tail -n +2") == unit  # and there is no drop-in
    process = node.run(f"cat /proc/{node.unit('MainPID')}/status")
    assert f"Uid:\t{node.run('id -u gpumond')}\t" in process
    assert "CapBnd:\t0000000000000000" in process and "Seccomp:\t2" in process
    node.until(lambda: [gpu["up"] for gpu in node.status()["gpus"]] == [True] * 4)
    assert node.wait("gpumond check") == "OK: no fault on 4 GPUs"
    node.run(f"sudo -u gpumond gpumond doctor --config {CONFIG}")
    # The hardening denies the daemon nothing that it needs.
    assert node.run(f"journalctl --quiet -u gpumond --priority {ERROR}") == ""


def test_attribution_under_cgroup_v2(node):
    assert_attribution(node, "^0::.*")


def test_the_epilog_appends_the_summary(node):
    job = node.submit("alice", 2, options="--output out-%5j")
    node.until(lambda: node.job(job).get("gpus") == [0, 1])
    node.finish("alice", job)
    path = f"~alice/out-{int(job):05}"
    node.wait(f"grep 'GPU time' {path}")
    assert f"gpumond: job {job} on gpu01, GPUs 0, 1," in node.run(f"cat {path}")


def line_of(comment):
    lines = (disk.HERE / "root" / TRAIN).read_text().splitlines()
    [number] = (n for n, line in enumerate(lines, 1) if line.endswith(f"# the {comment} line"))
    return f"train.py:{number}"


def assert_stacks(text):
    assert f"rank 2: barrier, {line_of('odd')}" in text, text
    assert f"ranks 0, 1: all_reduce, {line_of('common')}" in text, text
    assert f"read_sample, {line_of('loader')}" in text, text


def assert_no_stacks(text):
    assert not any(word in text for word in ("train.py", "secret_step", "read_sample")), text


@pytest.fixture(scope="class")
def hung(started):
    """Under Yama, two jobs hang. Alice's home is shut and holds her Python; Bob's is open."""
    node = started
    node.run(f"""
        {disk.manual("Stacks of unattended hangs")[0]}
        printf '[detect]\\nhang_after = "10s"\\n' >>{CONFIG}; systemctl reload gpumond
        echo {NO_HEALTH_CHECK} >/etc/default/gpumond
        sysctl kernel.yama.ptrace_scope=1
        chmod 700 ~alice; chmod 755 ~bob
        install -o alice /usr/bin/python3 /{TRAIN} ~alice; install -o bob /{TRAIN} ~bob""")
    profile = 'GPUMOND_DETECT_HANG_AFTER=10s gpumond profile -o run.jsonl.gz --on-hang "touch hung"'
    alice = node.submit("alice", 3, "./python3 train.py", "--cpus-per-task 2")
    bob = node.submit("bob", 1, f"{profile} -- python3 train.py >/dev/null 2>&1")
    yield alice, bob
    node.run(f"""
        touch ~alice/{alice}.stop ~bob/{bob}.stop; rm /etc/default/gpumond
        cp site.toml {CONFIG}; systemctl reload gpumond""")
    node.until(lambda: all(gpu["free"] for gpu in node.status()["gpus"]))


class TestHungJobs:
    """The steps of one story, in their order."""

    def test_profile_gets_stacks_under_yama(self, node, hung):
        node.wait("test -e ~bob/hung")
        stacks = node.run("cat ~bob/run-stacks-1.txt")
        assert line_of("odd") in stacks and line_of("loader") in stacks, stacks
        assert node.run("stat -c %a ~bob/run-stacks-1.txt ~bob/run.jsonl.gz") == "600\n600"

    def test_only_the_owner_and_root_see_the_units_stacks(self, node, hung):
        alice, bob = hung
        file = f"/run/gpumond-stacks/{alice}.json"
        for job in alice, bob:
            print(node.wait(f"cat /run/gpumond-stacks/{job}.json"))
            node.wait(f"grep 'private.: true' /run/gpumond-stacks/{job}.json")
        assert_stacks(node.as_user("alice", f"gpumond status --job {alice}"))
        assert_stacks(node.run(f"cat {file}"))
        seen = node.as_user("bob", f"gpumond status --job {alice}")
        assert "hang" in seen and "owner and root alone" in seen
        assert_no_stacks(seen)
        for user, command in ("bob", "cat"), ("gpumond", "cat"), ("alice", "tee"):
            assert "Permission denied" in node.attempt(f"sudo -u {user} {command} {file}")[1]
        for path in "/metrics", "/api/v1/status":  # the page is drawn from the latter
            assert_no_stacks(node.get(path))
        assert_no_stacks(node.run("cat /run/gpumond/state.json; journalctl -u 'gpumond*'"))

    def test_why_gives_host_evidence_under_yama_and_stacks_without(self, node, hung):
        why = f"gpumond why {hung[0]} --timeout 2m"

        def answer_with(words):
            """Under emulation py-spy can run out of time, so it may need another try."""
            return node.wait(f"cd ~alice; sudo -u alice {why} | grep -z '{words}'")

        # With no stacks, its idle GPU still shows the odd rank.
        text = " ".join(answer_with("rank 2: asleep.*odd.*ptrace_scope").split())
        assert "ranks 0, 1: asleep" in text and "gpumond profile" in text, text
        assert_no_stacks(text)
        node.run("sysctl kernel.yama.ptrace_scope=0")
        assert_stacks(answer_with("2: barrier.*0, 1: all_reduce.*read_sample"))
        refusal = node.as_user("bob", why)
        assert "belongs to alice" in refusal
        assert_no_stacks(refusal)

    def test_the_daemon_names_a_stopped_rank(self, node, hung):
        pid = int(node.run(f"cat ~alice/{hung[0]}.rank2"))
        node.run(f"kill -STOP {pid}")

        def causes():
            findings = (one for one in node.job(hung[0])["findings"] if one["kind"] == "hang")
            return [(p["pid"], p["cause"]) for f in findings for p in f["processes"] if p["cause"]]

        assert node.until(causes) == [(pid, "stopped")]

    def test_an_upgrade_keeps_the_account_and_the_findings(self, node, hung):
        def hangs(job):
            return [round(one["start"]) for one in job["findings"] if one["kind"] == "hang"]

        before = node.job(hung[0])
        node.restart_by(f"umask 027; cp {CONFIG} /run/kept; dpkg -i gpumond_*.deb")
        node.run(f"cmp /run/kept {CONFIG}; systemctl is-active gpumond-stacks.path")
        after = node.until(lambda: node.job(hung[0]))
        assert after["start"] == pytest.approx(before["start"], abs=2)
        assert after["energy_joules"] >= before["energy_joules"] > 0
        assert hangs(after)[0] == pytest.approx(hangs(before)[0], abs=2)

    def test_the_epilog_puts_stacks_where_only_the_owner_reads_them(self, node, hung):
        alice, bob = hung
        node.run(f"touch ~alice/{alice}.stop ~bob/{bob}.stop")
        node.wait('test -z "$(ls /run/gpumond-stacks)"')
        assert_stacks(node.run(f"cat ~alice/slurm-{alice}.out"))

        name = f"gpumond-stacks-{bob}.txt"
        output = node.as_user("alice", f"cat ~bob/slurm-{bob}.out")
        assert "hang" in output and name in output, output
        assert_no_stacks(output)
        assert "Permission denied" in node.as_user("alice", f"cat ~bob/{name}")
        assert f"rank 0: barrier, {line_of('odd')}" in node.as_user("bob", f"cat {name}")
        node.wait("! pgrep -u gpumond-stacks")


def test_a_reload_is_applied_or_else_refused_aloud(node):
    pid = node.unit("MainPID")
    node.run(f"""sed -i 's/^#compat/compat/' {CONFIG}; systemctl reload gpumond""")
    node.logged("configuration reloaded", INFO)
    node.until(lambda: node.samples("DCGM_FI_DEV_GPU_UTIL"))

    node.run(f"""sed -i 's/^#interval.*/interval = "soon"/' {CONFIG}; systemctl reload gpumond""")
    try:
        assert "soon" in node.logged("kept the old configuration", ERROR)
        assert node.samples("DCGM_FI_DEV_GPU_UTIL")
        status, output = node.attempt("gpumond doctor")
        assert status == 1 and "reload" in output, output
    finally:
        node.run(f"cp site.toml {CONFIG}; systemctl reload gpumond")
    node.until(lambda: not node.samples("DCGM_FI_DEV_GPU_UTIL"))
    assert node.unit("MainPID") == pid


def test_only_a_daemon_that_stops_is_restarted_by_the_watchdog(node):
    # By now it has run for longer than WatchdogSec, or will have soon.
    node.wait(f"(($(ps -o etimes= {node.unit('MainPID')}) > 70))")
    assert node.unit("NRestarts") == "0"
    node.restart_by(f"kill -STOP {node.unit('MainPID')}")
    node.run("journalctl -u gpumond | grep 'Watchdog timeout'")
    node.ready()


def test_an_xid_a_pause_and_an_account_outlive_the_daemon(node):
    job = node.submit("alice", 1)
    try:
        node.raise_xid(3)
        node.until(lambda: node.job(job).get("working_seconds"))
        node.run("gpumond pause --for 1h")
        before, until = node.job(job), node.status()["paused_until"]
        for script in (
            "systemctl restart gpumond",
            "systemctl kill --signal KILL gpumond",
            "systemctl stop gpumond; systemctl start gpumond",
        ):
            node.restart_by(script)
            assert node.status()["paused_until"] == pytest.approx(until, abs=2), script
            node.run("! grep -l libnvidia-ml $(pgrep -u gpumond | sed 's|.*|/proc/&/maps|')")
        node.run("gpumond resume")
        node.get("/readyz")
        after = node.until(lambda: node.job(job))
        assert after["start"] == pytest.approx(before["start"], abs=2)
        assert after["working_seconds"] >= before["working_seconds"]
        status, output = node.attempt("gpumond check")
        assert status == 2 and f"XID {UNCONTAINED_ECC}" in output, output
    finally:
        node.attempt(f"touch ~alice/{job}.stop; gpumond resume; gpumond clear -i 3")
    node.wait("gpumond check")


def test_slurm_drains_the_node_until_the_xid_is_cleared(node):
    note = "trap 'echo $? >>/run/health-checks' EXIT"  # the health check sources this file
    node.run(f"cat >/etc/default/gpumond <<'END'\nGPUMOND_DRAIN=true\n{note}\nEND")
    try:
        node.raise_xid(2)
        reason = node.wait("sinfo -h -o '%T %E' | grep ^drain")
        assert "gpumond:" in reason and "GPU 2" in reason and str(UNCONTAINED_ECC) in reason

        node.run("gpumond clear -i 2")
        node.wait("tail -n 1 /run/health-checks | grep -x 0")
        node.run("sinfo -h -o %T | grep ^drain")  # gpumond never resumes a node
        node.run("scontrol update nodename=gpu01 state=resume; : >/run/health-checks")
        assert node.wait("grep -m 1 . /run/health-checks") == "0"
        node.wait("sinfo -h -o %T | grep -x idle")
    finally:
        node.run("rm /etc/default/gpumond")
        node.attempt("gpumond clear -i 2 || true; scontrol update nodename=gpu01 state=resume")


def test_doctor_fails_while_the_service_is_stopped(node):
    node.run("systemctl stop gpumond")
    try:
        status, output = node.attempt("gpumond doctor")
    finally:
        node.run("systemctl start gpumond")
    failures = [line for line in output.splitlines() if line.startswith("FAIL")]
    assert status == 1 and len(failures) == 1 and "service" in failures[0], output


def test_a_reboot_clears_the_state_and_attribution_holds_under_cgroup_v1(node):
    node.ready()
    node.raise_xid(1)
    node.run("gpumond pause --for 1h; systemctl stop slurmctld; sync")
    node.power_off()
    node.boot("systemd.unified_cgroup_hierarchy=0")
    node.ready()
    assert node.wait("gpumond check") == "OK: no fault on 4 GPUs"
    assert_attribution(node, ":devices:.*")


def test_removal_leaves_only_the_sites_configuration(node):
    node.run("systemctl enable --now gpumond-stacks.path")
    # Slurm's health check runs as root, and may write bytecode in the middle of the removal.
    late = "python3 -m compileall -q /opt/gpumond/lib/site-packages/gpumond/model"
    node.run(f"echo {late} >>/var/lib/dpkg/info/gpumond.prerm")
    node.run(disk.manual("Removal")[0].splitlines()[0])
    assert node.attempt("pgrep -u gpumond,gpumond-stacks") == (1, "")
    left = node.run("find /etc /opt /run /usr/local /usr/bin -name '*gpumond*' || true")
    assert left == "/etc/gpumond"
    node.run(f"cmp site.toml {CONFIG}; dpkg --purge gpumond; test ! -e /etc/gpumond")

"""gpumond profile as a user runs it, on the stand-in NVML."""

import fcntl
import json
import os
import pty
import resource
import select
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from gpumond.history.options import LogOptions
from gpumond.history.reader import read_log
from gpumond.host import procfs
from gpumond.model.errors import UserError
from gpumond.profile import yama
from tests.support.daemon import GPUMOND, children, wait_for
from tests.support.slurm import PATH, Cluster
from tests.support.standin import DRIVER, StandIn

pytestmark = pytest.mark.system

# Prints each signal that it gets, as it gets it.
LISTENER = """
import os, signal, sys
for name in "INT TERM HUP USR1 USR2 WINCH PIPE RTMAX".split():
    signal.signal(signal.Signals["SIG" + name], lambda number, _: os.write(1, b"%d\\n" % number))
os.write(1, b"%d\\n" % os.getpid())
sys.stdin.readline()
"""
WAIT_FOR_TERM = "signal.signal(signal.SIGTERM, signal.SIG_DFL)\nwhile True: signal.pause()"


@pytest.fixture
def nvml(tmp_path):
    (tmp_path / "out").mkdir()
    return StandIn(tmp_path, gpus=3)


@pytest.fixture
def start(tmp_path, nvml):
    started = []

    def start(*command, flags=(), env=None, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(
            [*GPUMOND, "profile", *flags, "--", *command],
            cwd=tmp_path / "out",
            env={"PATH": PATH, "TMPDIR": str(tmp_path), **nvml.variables, **(env or {})},
            text=True,
            start_new_session=True,
            **pipes | options,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def frames_of(path):
    try:
        return list(read_log(str(path), LogOptions())[1])
    except UserError:
        return []


@pytest.fixture
def frames(tmp_path):
    return lambda: [frame for path in tmp_path.glob("out/*.gz") for frame in frames_of(path)]


def has_ended(pid):
    return ") Z " in (procfs.read(f"/proc/{pid}/stat") or ") Z ")


def recorder_of(process):
    (pid,) = (pid for pid in children(process.pid) if os.getsid(pid) == pid)
    return pid


def test_streams_arguments_and_the_exit_code_pass_through(start, frames, tmp_path):
    process = start("sh", "-c", 'cat; echo "$@" >&2; exit 3', "sh", "--", "-o", "--help")
    wait_for(lambda: len(frames()) > 5)
    out, err = process.communicate("in\n")
    (recording,) = tmp_path.glob("out/*")
    assert (process.returncode, out) == (3, "in\n")
    assert err.startswith("-- -o --help\ngpumond on ")
    assert err.endswith(f"gpumond report {recording.name}\n")
    assert not list(tmp_path.glob("gpumond-phase-*"))


def unusual_state():
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGCHLD:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 300))
    os.umask(0o027)


@pytest.mark.parametrize("prepare", [None, unusual_state])
def test_the_program_inherits_what_it_would_without_us(start, prepare):
    command = "grep", "-hE", "^(Sig[BI]|Umask|Max)", "/proc/self/status", "/proc/self/limits"
    plain = subprocess.check_output(command, text=True, preexec_fn=prepare)
    process = start(*command, "no-such-file", preexec_fn=prepare)
    assert (process.communicate()[0], process.returncode) == (plain, 2)


@pytest.mark.parametrize("locale", [{"LANG": "C"}, {"LC_CTYPE": "C"}])
def test_the_program_gets_the_environment_that_we_were_given(start, nvml, locale):
    given = locale | {"ODD name": "a=b\n\udcff", "EMPTY": ""}
    output = start("env", "-0", env=given, errors="surrogateescape").communicate()[0]
    got = dict(entry.split("=", 1) for entry in output.split("\0")[:-1])
    documented = {"GPUMOND_PHASE_FILE", *yama.ptracer_variables()}
    assert got.keys() == {"PATH", "TMPDIR", *nvml.variables, *given, *documented}
    assert given.items() <= got.items()


@pytest.mark.parametrize("closed", [[1], [0, 1, 2]])
def test_closed_streams_stay_closed_and_the_exit_code_is_kept(start, closed):
    source, sink = os.pipe()
    script = f"for n in $(seq 0 30); do [ -e /proc/$$/fd/$n ] && open+=($n); done; exec >&{sink}"
    process = start(
        *("bash", "-c", script + '; echo "${open[@]}"'),
        pass_fds=[sink],
        preexec_fn=lambda: list(map(os.close, closed)),
    )
    os.close(sink)
    err = process.communicate()[1]
    with os.fdopen(source) as pipe:
        assert {*map(int, pipe.read().split()), sink} == {0, 1, 2, sink} - {*closed}
    assert (process.returncode, err[:11]) == (0, "" if 2 in closed else "gpumond on ")


def test_what_the_program_closes_is_closed_and_the_summary_still_comes(start, frames, tmp_path):
    source, sink = os.pipe()
    settings, writer = os.pipe()
    os.write(writer, b'node_name = "piped"')
    os.close(writer)
    with (tmp_path / "flock").open("w") as lock, (tmp_path / "lockf").open("w") as kept:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = start(
            *("bash", "-c", f"exec <&- >&- 2>&- {sink}>&- {lock.fileno()}>&- sleep 60"),
            flags=["--config", f"/dev/fd/{settings}"],
            pass_fds=[sink, settings, lock.fileno(), kept.fileno()],
            preexec_fn=lambda: fcntl.lockf(kept, fcntl.LOCK_EX),
        )
    os.close(sink), os.close(settings)
    wait_for(frames)
    for pipe in source, process.stdout.fileno():
        assert select.select([pipe], [], [], 10)[0]
        assert os.read(pipe, 1) == b""
    with pytest.raises(BrokenPipeError):
        os.write(process.stdin.fileno(), b"x")
    with (tmp_path / "flock").open("w") as lock, (tmp_path / "lockf").open("w") as kept:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(BlockingIOError):
            fcntl.lockf(kept, fcntl.LOCK_EX | fcntl.LOCK_NB)
    process.terminate()
    assert process.communicate()[1].startswith("gpumond on piped: ")
    os.close(source)


def test_a_script_needs_no_first_line_but_a_foreign_binary_is_refused(start, tmp_path):
    for name, content in ("script", b'echo "$0" "$1"; exit 4'), ("binary", b"\x7fELF\0\0"):
        (tmp_path / name).write_bytes(content)
        (tmp_path / name).chmod(0o755)
    path = {"PATH": f"/no/such:{tmp_path}"}
    script, binary = start("script", "a b", env=path), start("../binary")
    assert (script.communicate()[0], script.returncode) == (f"{tmp_path}/script a b\n", 4)
    assert binary.communicate()[1] == "gpumond: cannot run ../binary: Exec format error\n"
    assert binary.returncode == 126


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGSEGV])
def test_we_die_of_the_signal_that_the_program_died_of(start, number):
    process = start("sh", "-c", f"ulimit -c 0; kill -{number:d} $$")
    assert "gpumond on " in process.communicate()[1]
    assert process.returncode == -number


@pytest.mark.parametrize(("program", "code"), [("no-such-program", 127), ("/etc/passwd", 126)])
def test_a_program_that_cannot_run_gets_the_shells_code(start, tmp_path, program, code):
    process = start(program)
    assert process.communicate()[1].startswith(f"gpumond: cannot run {program}: ")
    assert (process.returncode, list(tmp_path.glob("out/*"))) == (code, [])


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once_whoever_else_it_was_sent_to(start, frames, send):
    process = start(sys.executable, "-c", LISTENER)
    process.stdout.readline()
    wait_for(frames)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR1:
        count = len(frames())
        send(process.pid, number)
        assert process.stdout.readline() == f"{number:d}\n"
        wait_for(lambda count=count: len(frames()) > count)  # the recorder goes on
    assert process.communicate("\n")[0] == ""
    assert process.returncode == 0


def test_signals_that_come_together_arrive_once_each(start):
    process = start(sys.executable, "-c", LISTENER)
    process.stdout.readline()
    group, alone = os.killpg, os.kill

    def by_command_line(launcher, number):
        for pid in launcher, *children(launcher):
            if LISTENER in Path(f"/proc/{pid}/cmdline").read_text():
                os.kill(pid, number)

    for burst in (
        {signal.SIGUSR1: group, signal.SIGTERM: group},
        {signal.SIGTERM: group, signal.SIGUSR1: group, signal.SIGWINCH: group},
        {signal.SIGUSR1: alone, signal.SIGTERM: group, signal.SIGHUP: by_command_line},
        {signal.SIGUSR2: group, signal.SIGTERM: alone, signal.SIGPIPE: alone},
    ):
        # We forward the lowest first, so once the last has arrived any repeat has too.
        burst[signal.SIGRTMAX] = alone
        for number, send in burst.items():
            send(process.pid, number)
        assert sorted(int(process.stdout.readline()) for _ in burst) == sorted(burst)
    assert process.communicate("\n")[0] == ""


def test_ctrl_c_at_a_terminal_arrives_once(start, frames):
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)
    process = start(
        sys.executable, "-c", LISTENER, stdin=terminal, preexec_fn=lambda: os.open(name, os.O_RDWR)
    )
    process.stdout.readline()
    count = len(wait_for(frames))
    os.write(keyboard, b"\x03")
    wait_for(lambda: len(frames()) > count + 5)
    os.write(keyboard, b"\n")
    assert process.communicate()[0] == "2\n"
    os.close(keyboard), os.close(terminal)


def test_the_programs_gpus_are_recorded_at_5_hz_in_their_phases(start, frames, nvml):
    script = (
        "import gpumond, os\nprint(os.getpid(), flush=True)\nwith gpumond.phase('train'): input()"
    )
    nvml.set(0, pids=[os.getpid()])
    nvml.set(2, utilization=0, memory_mib=0)
    process = start("sh", "-c", f'gpumond phase load; read _; python -c "{script}"')
    wait_for(lambda: any(frame.phase == "load" for frame in frames()))
    print(file=process.stdin, flush=True)
    nvml.set(1, pids=[int(process.stdout.readline())])
    wait_for(lambda: sum(frame.phase == "train" for frame in frames()) > 15)
    process.communicate("\n")
    last = frames()[-1]
    assert [gpu.card.index for gpu in last.gpus] == [1, 2]
    assert [hold.gpu for hold in last.allocation.jobs[0].holds] == [last.gpus[0].card.key]
    assert "sm_activity_ratio" in last.gpus[0].values
    assert "energy_joules_total" not in last.gpus[0].values
    times = [frame.time for frame in frames()]
    steps = sorted(b - a for a, b in pairwise(times))
    assert steps[len(steps) // 2] == pytest.approx(0.2, abs=0.05)


RANKS = """
import gpumond, os, sys
def mark_and_wait(name):
    with gpumond.phase(name):
        if name == "logging" and not os.fork():
            mark_and_wait("decode")
        os.write(1, f"{name} {os.getpid()}\\n".encode())
        sys.stdin.read()
    os._exit(0)
if not os.fork():
    mark_and_wait("logging")
if not os.fork():
    mark_and_wait("backward")
print("plain", os.getpid(), flush=True)
sys.stdin.read()
"""


def test_each_gpu_is_reported_in_the_phase_of_its_own_process(start, frames, nvml, tmp_path):
    process = start("sh", "-c", 'timeout 9 gpumond phase job; python -c "$0"', RANKS)
    pids = dict(process.stdout.readline().split() for _ in range(4))
    for index, name in enumerate(["backward", "plain", "logging"]):
        nvml.set(index, pids=[int(pids[name])])
    wait_for(lambda: sum(len(frame.gpu_phases) == 3 for frame in frames()) > 3)
    process.communicate()
    report = subprocess.check_output([*GPUMOND, "report", *tmp_path.glob("out/*"), "--json"])
    for gpu, name in zip(json.loads(report)["gpus"], ["backward", "job", "logging"], strict=True):
        assert name in [phase["name"] for phase in gpu["phases"]]
    placed = next(frame.gpu_phases for frame in frames() if len(frame.gpu_phases) == 3)
    assert [*placed.values()] == ["backward", "job", "logging"]


def test_a_replay_gives_the_findings_that_were_told_live(start, frames, nvml, tmp_path):
    process = start("cat", env={"CUDA_VISIBLE_DEVICES": "1"})
    wait_for(frames)
    nvml.set(1, xid=79, xids=1)
    wait_for(lambda: any(gpu.xids for frame in frames() for gpu in frame.gpus))
    told = " ".join(process.communicate()[1].split())
    replay = subprocess.check_output([*GPUMOND, "analyze", *tmp_path.glob("out/*"), "--json"])
    (finding,) = json.loads(replay)["findings"]
    assert (finding["kind"], finding["suspects"]) == ("gpu_fault", [1])
    assert finding["evidence"] in told


def test_a_program_that_uses_no_gpu_is_told_so(start, frames, nvml):
    for index in range(3):
        nvml.set(index, utilization=0, memory_activity=0, sm_activity=0, memory_mib=0)
    process = start("cat")
    wait_for(lambda: len(frames()) > 5)
    assert "never used a GPU: no kernel was seen" in process.communicate()[1]


def test_after_kill_9_of_everything_the_recording_reads(start, frames):
    process = start("cat")
    count = len(wait_for(lambda: len(frames()) > 5 and frames()))
    os.kill(recorder_of(process), signal.SIGKILL)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert len(frames()) >= count


def test_kill_9_ends_the_program_but_not_its_children_and_nothing_is_left(start, frames, tmp_path):
    process = start("sh", "-c", "exec 3<&0; cat <&3 2>&- & echo $$; exec sleep 600")
    program = int(process.stdout.readline())
    wait_for(frames)
    process.kill()
    wait_for(lambda: has_ended(program))
    assert process.stderr.readline().startswith("gpumond on ")
    assert process.communicate("alive\n")[0] == "alive\n"
    assert not list(tmp_path.glob("gpumond-phase-*"))


@pytest.fixture
def full_pipe():
    source, sink = os.pipe()
    os.write(sink, bytes(fcntl.fcntl(sink, fcntl.F_GETPIPE_SZ)))
    yield sink
    os.close(source), os.close(sink)


@pytest.mark.parametrize(
    ("command", "flags", "code"),
    [
        (["sh", "-c", "exit 3"], [], 3),
        (["sh", "-c", "exit 3"], ["--config", "gone.toml", "-o", "gone/run"], 3),
        (["/bin/false"], ["--trace-phase", "train"], 1),
        (["no-such-program"], [], 127),
    ],
)
def test_a_full_stderr_does_not_keep_us_from_exiting(start, full_pipe, command, flags, code):
    assert start(*command, flags=flags, stderr=full_pipe).wait(60) == code
    assert os.get_blocking(full_pipe)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_full_stderr_does_not_keep_a_signal_from_ending_all(start, frames, full_pipe, number):
    process = start("sleep", "600", flags=["--config", "gone.toml"], stderr=full_pipe)
    wait_for(frames)
    started = children(process.pid)
    process.send_signal(number)
    assert process.wait(60) == -number
    wait_for(lambda: all(map(has_ended, started)))


def test_the_wait_for_a_stuck_recorder_can_be_interrupted(start, frames):
    process = start("sh", "-c", "exec cat", flags=["--trace"])  # it would wait for two minutes
    wait_for(frames)
    os.kill(recorder_of(process), signal.SIGSTOP)
    wait_for(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
    assert "did not finish" in process.communicate()[1]


@pytest.mark.parametrize(
    ("number", "told"), [(signal.SIGKILL, "recorder died"), (signal.SIGSTOP, "did not finish")]
)
def test_a_recorder_that_dies_or_sticks_does_not_harm_the_program(start, frames, number, told):
    process = start("cat")
    wait_for(frames)
    os.kill(recorder_of(process), number)
    out, err = process.communicate("alive\n")
    assert (process.returncode, out) == (0, "alive\n")
    assert told in err


@pytest.mark.parametrize("trouble", [{"hangs": 1}, {"crashes": 1}])
def test_a_sick_driver_does_not_harm_the_program(start, nvml, trouble):
    nvml.set(DRIVER, **trouble)
    process = start("sh", "-c", "echo done; exit 5")
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (5, "done\n")
    assert "could not be read" in err
    assert "never used" not in err


def test_a_full_disk_ends_the_recording_but_not_the_run(start, frames):
    limit = resource.RLIMIT_FSIZE, (2000, 2000)
    process = start("cat", preexec_fn=lambda: resource.setrlimit(*limit))
    assert "the recording ends here" in process.stderr.readline()
    out, err = process.communicate("alive\n")
    assert (process.returncode, out) == (0, "alive\n")
    assert err.startswith("gpumond on ")
    assert frames()


def test_bad_settings_and_a_bad_output_do_not_stop_the_program(start):
    process = start("echo", "alive", flags=["--config", "gone.toml", "-o", "gone/run"])
    out, err = process.communicate()
    assert (process.returncode, out) == (0, "alive\n")
    assert ["gone.toml" in err, "gone/run" in err, "gpumond on " in err] == [True] * 3


def test_runs_in_parallel_keep_their_files_apart(start, tmp_path):
    for process in [start("true", flags=["-o", "run.jsonl.gz"]) for _ in range(3)]:
        process.communicate()
    assert [bool(frames_of(path)) for path in tmp_path.glob("out/run*")] == [True] * 3


@pytest.fixture(scope="module")
def cluster():
    with Cluster(nodes=("gpu001", "gpu002")) as cluster:
        cluster.nvml = StandIn(cluster.dir, gpus=4)
        yield cluster.boot()


def run_job(cluster, name, options, script, tasks, then=None):
    """Runs a job until each task has recorded for a while. Returns its id, output and files."""
    folder = cluster.home / name
    wait = f"sh -c 'until [ -e {folder}.end ]; do sleep 0.2; done'"
    script = script.format(profile=f"gpumond profile -o {folder}/ --", wait=wait)
    job = cluster.submit(*options, f"-o{name}.out", script=script, env=cluster.nvml.variables)
    wait_for(lambda: sum(len(frames_of(path)) > 10 for path in folder.glob("*")) == tasks)
    if then:
        then(job)
    folder.with_suffix(".end").touch()
    wait_for(lambda: not cluster.run("squeue", "-h", "-j", job))
    return job, folder.with_suffix(".out").read_text(), sorted(folder.glob("*"))


def test_under_sbatch_only_the_jobs_gpus_are_recorded(cluster):
    other = cluster.submit("-wgpu001", "--gres=gpu:1", "--mem=1G")
    options = "-wgpu001", "--gres=gpu:2", "--mem=1G"
    job, output, (path,) = run_job(cluster, "batch", options, "{profile} {wait}", 1)
    cluster.run("scancel", other)
    last = frames_of(path)[-1]
    assert [gpu.card.index for gpu in last.gpus] == [1, 2]
    assert [each.id for each in last.allocation.jobs] == [job]
    assert path.name.startswith(f"gpumond-{job}-gpu001-")
    assert "gpumond on gpu001: " in output


def test_under_srun_the_report_counts_each_gpu_once(cluster):
    options = "-N2", "--ntasks-per-node=2", "--gres=gpu:2", "--mem=1G"
    _, output, paths = run_job(cluster, "step", options, "srun {profile} {wait}", 4)
    assert [output.count(f"gpumond on {node}: ") for node in cluster.nodes] == [2, 2]
    report = json.loads(subprocess.check_output([*GPUMOND, "report", *paths, "--json"]))
    gpus = [(gpu["node"], gpu["index"]) for gpu in report["gpus"]]
    assert gpus == [(node, index) for node in cluster.nodes for index in (0, 1)]


def test_slurms_signal_arrives_once_and_scancel_leaves_a_summary(cluster):
    (cluster.home / "listen.py").write_text(LISTENER + WAIT_FOR_TERM)

    def then(job):
        cluster.run("scancel", "--signal=USR1", job)
        (path,) = cluster.home.glob("signal/*")
        count = len(frames_of(path))
        wait_for(lambda: len(frames_of(path)) > count + 10)
        cluster.run("scancel", "--signal=TERM", job)
        wait_for(lambda: "gpumond on " in (cluster.home / "signal.out").read_text())

    options = "--gres=gpu:1", "--mem=1G"
    _, output, _ = run_job(cluster, "signal", options, "srun {profile} python listen.py", 1, then)
    assert output.splitlines().count(str(signal.SIGUSR1.value)) == 1

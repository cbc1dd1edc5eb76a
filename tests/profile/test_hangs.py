import signal
import stat

from gpumond.profile.files import SHARED, RecordingFile, save_stacks
from gpumond.profile.hook import Hook


def test_the_command_gets_facts_as_variables_and_no_blocked_signal(capfd):
    hook = Hook('printf "%s\\n" "$GPUMOND_HANG_NODE"; grep SigBlk /proc/self/status; exit 3')
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        hook.run({"GPUMOND_HANG_NODE": "$(echo a); 'b"})
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    hook.finish()
    failed = "gpumond: the --on-hang command failed (exit code 3)"
    assert capfd.readouterr() == ("", f"$(echo a); 'b\nSigBlk:\t{0:016}\n{failed}\n")


def test_stacks_overwrite_nothing_and_find_a_place(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    recordings = [tmp_path / "run.jsonl.gz"] * 2 + [tmp_path / "gone/run.jsonl.gz", None]
    paths = [save_stacks(recording, 1, str(n)) for n, recording in enumerate(recordings)]
    assert paths[0].name == "run-stacks-1.txt"
    assert [path.read_text() for path in paths] == ["0", "1", "2", "3"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600}


def test_only_a_recording_with_stacks_is_private(tmp_path):
    (plain := tmp_path / "plain").touch()
    private, shared = (RecordingFile(f"{tmp_path}/", "n1", None, 7, *m) for m in ((), (SHARED,)))
    assert stat.S_IMODE(private.path.stat().st_mode) == 0o600
    assert shared.path.stat().st_mode == plain.stat().st_mode

import os
import signal

import pytest

from gpumond.daemon import textfile
from tests.support.daemon import Daemon, wait_for


def test_a_reader_keeps_the_whole_old_file(tmp_path):
    path = tmp_path / "gpumond.prom"
    textfile.write(path, b"old 1\n")
    with path.open("rb") as reader:
        textfile.write(path, b"new 2\n")
        assert (reader.read(), path.read_bytes()) == (b"old 1\n", b"new 2\n")
    assert list(tmp_path.iterdir()) == [path]


def test_others_may_read_it_whatever_the_umask(tmp_path):
    before = os.umask(0o077)
    try:
        textfile.write(tmp_path / "gpumond.prom", b"")
    finally:
        os.umask(before)
    assert (tmp_path / "gpumond.prom").stat().st_mode & 0o777 == 0o644


def test_a_link_in_the_drafts_place_is_not_followed(tmp_path):
    (tmp_path / "precious").write_text("kept")
    (tmp_path / ".gpumond.prom.tmp").symlink_to(tmp_path / "precious")
    textfile.write(tmp_path / "gpumond.prom", b"new 2\n")
    assert (tmp_path / "precious").read_text() == "kept"


def test_a_failure_leaves_nothing_behind(tmp_path):
    (tmp_path / "gpumond.prom").mkdir()
    with pytest.raises(OSError):
        textfile.write(tmp_path / "gpumond.prom", b"new 2\n")
    assert [path.name for path in tmp_path.iterdir()] == ["gpumond.prom"]


@pytest.mark.system
def test_the_daemon_outlasts_a_missing_folder_and_a_refused_rival_keeps_off(tmp_path):
    path = tmp_path / "later/gpumond.prom"
    flags = "--demo", "healthy", "--interval=200ms", "--textfile", path
    with Daemon(tmp_path, *flags) as daemon:
        wait_for(lambda: daemon.log("cannot write the textfile"))
        assert daemon.get("/healthz")[0] == 200
        path.parent.mkdir()
        wait_for(path.exists)
        daemon.process.send_signal(signal.SIGSTOP)  # or it might replace what the rival removed
        rival = daemon.command("run", "--web.listen-address=127.0.0.1:0", *flags)
        survived = path.exists()
        daemon.process.send_signal(signal.SIGCONT)
        assert rival.returncode == 2 and "another gpumond" in rival.stderr and survived
    assert not path.exists()

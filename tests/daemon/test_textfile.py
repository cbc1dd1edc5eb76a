import signal

import pytest

from tests.support.daemon import Daemon, wait_for


@pytest.mark.system
def test_the_daemon_outlasts_a_missing_folder_and_a_refused_rival_keeps_off(tmp_path):
    path = tmp_path / "later/gpumond.prom"
    flags = "--demo", "healthy", "--interval=200ms", "--textfile", path
    with Daemon(tmp_path, *flags) as daemon:
        wait_for(lambda: daemon.log("cannot write the textfile"))
        assert daemon.get("/healthz")[0] == 200
        path.parent.mkdir()
        wait_for(path.exists)
        assert path.stat().st_mode & 0o777 == 0o644
        daemon.process.send_signal(signal.SIGSTOP)  # or it might replace what the rival removed
        rival = daemon.command("run", "--web.listen-address=127.0.0.1:0", *flags)
        survived = path.exists()
        daemon.process.send_signal(signal.SIGCONT)
        assert rival.returncode == 2 and "another gpumond" in rival.stderr and survived
    assert not path.exists()

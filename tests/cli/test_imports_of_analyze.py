import subprocess
import sys


def test_a_csv_log_does_not_load_the_recording_reader(tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("t,index,util,power\n0,0,5,50\n1,0,5,50\n")
    command = [sys.executable, "-X", "importtime", "-m", "gpumond", "analyze", log]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "gpumond.history.reader" in imports
    assert "msgspec" not in imports
    assert "gpumond.history.recording.reader" not in imports

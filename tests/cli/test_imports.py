import subprocess
import sys

import pytest

# Packages and modules, by the start of their names.
NOT_FOR_A_LOG = (
    *("msgspec", "jinja2", "sqlite3", "gpumond.history.recording.reader", "gpumond.daemon.config"),
    *(f"gpumond.traces.{name}" for name in ("kernels", "pytorch", "split", "flight.dump")),
    *(f"gpumond.views.report.{name}" for name in ("compare", "several", "flight", "traces")),
    *("gpumond.analysis.compare", "gpumond.views.page", "gpumond.views.speedscope"),
)


@pytest.mark.parametrize("name", ["analyze", "report"])
def test_a_csv_log_loads_nothing_for_other_inputs_and_outputs(tmp_path, name):
    log = tmp_path / "log.csv"
    log.write_text("t,index,util,power\n0,0,5,50\n1,0,5,50\n")
    command = [sys.executable, "-X", "importtime", "-m", "gpumond", name, log]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "gpumond.history.reader" in loaded
    assert not {module for module in loaded if module.startswith(NOT_FOR_A_LOG)}

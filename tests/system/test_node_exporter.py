import pytest

from tests.support.daemon import Daemon, samples, wait_for
from tests.support.prometheus import fetch, running

pytestmark = pytest.mark.system


def test_node_exporter_serves_the_textfile(tmp_path):
    ours = "--demo", "shared", "--compat", "dcgm,jobstats", "--textfile", tmp_path / "gpumond.prom"
    theirs = "--collector.disable-defaults", "--collector.textfile"
    theirs += (f"--collector.textfile.directory={tmp_path}",)
    with Daemon(tmp_path, *ours), running("node_exporter", tmp_path, *theirs, ready="/") as address:

        def values(name):
            return [sample.value for sample in samples(fetch(f"http://{address}/metrics"), name)]

        wait_for(lambda: len(values("gpumond_gpu_power_watts")) == 8)
        assert values("DCGM_FI_DEV_GPU_TEMP") and values("nvidia_gpu_jobId")
        first = values("node_textfile_mtime_seconds")
        wait_for(lambda: values("node_textfile_mtime_seconds") > first, 120)
        assert values("node_textfile_scrape_error") == [0]

import os
from contextlib import closing

import pytest
import structlog

from gpumond.cli.main import main
from gpumond.daemon import log


@pytest.mark.parametrize("ours", [True, False])
def test_lines_have_a_priority_only_in_the_journal(capfd, monkeypatch, ours):
    stream = os.fstat(2)
    monkeypatch.setenv("JOURNAL_STREAM", f"{stream.st_dev}:{stream.st_ino + (not ours)}")
    with closing(log.Writer()) as writer:
        logger = log.logger(writer)
        for method in logger.info, logger.warning, logger.error:
            method("two\nlines")
        logger.exception("failed", exc_info=ValueError())
    structlog.reset_defaults()
    assert main(["run", "--no-such-flag"]) == 2
    starts = [line[:3] for line in capfd.readouterr().err.splitlines()]
    assert starts == (["<6>", "<4>", *["<3>"] * 3] if ours else [*['{"e'] * 4, "gpu"])

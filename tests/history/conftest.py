import functools
import time

import pytest

from tests.support import logs


@pytest.fixture
def read(tmp_path):
    return functools.partial(logs.read, tmp_path)


@pytest.fixture(autouse=True)
def zone():
    """Sets the local time zone, which starts as UTC."""
    with pytest.MonkeyPatch.context() as patch:

        def move(name):
            patch.setenv("TZ", name)
            time.tzset()

        move("UTC")
        yield move
    time.tzset()

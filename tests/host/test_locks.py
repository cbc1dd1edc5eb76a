import os

import pytest

from gpumond.host.locks import takes_lock
from gpumond.model.rank import Call

LOCKS = (
    "with lock:", "  with self._cache_lock:", "with CACHE_LOCK:", "with self.fileLock:",
    "with value.get_lock():", "held = slots.acquire()", "fcntl.flock(file, fcntl.LOCK_EX)",
)  # fmt: skip
OTHERS = "with block:", "with self.clock:", "with BLOCK:", "work.wait()  # lock.acquire()"


@pytest.mark.parametrize("line", LOCKS + OTHERS)
def test_lines_that_take_a_lock(tmp_path, line):
    (file := tmp_path / "train.py").write_text(f"pass\n{line}\n")
    found = [takes_lock(os.getpid(), Call("f", str(file), number)) for number in (1, 2, 3)]
    assert found == [False, line in LOCKS, False]


def test_only_a_regular_file_is_read(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo.py")
    with fifo.open("r+b", buffering=0) as writer:
        writer.write(b"with lock:\n")
        assert not takes_lock(os.getpid(), Call("f", str(fifo), 1))
        os.set_blocking(writer.fileno(), False)
        assert os.read(writer.fileno(), 99) == b"with lock:\n"
    assert not takes_lock(os.getpid(), Call("f", str(tmp_path / "absent.py"), 1))

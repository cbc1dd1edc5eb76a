"""Runs `torchjob_train` unchanged, and notes in FOLDER/doing what its GPU would be doing."""

import mmap
import os
import runpy
import sys
import time
from pathlib import Path

IDLE, WORKING, WAITING = range(3)


def main():
    import torch  # noqa: F401 - before the hook, which would slow the import

    rank = int(os.environ["RANK"])
    with Path(sys.argv[1], "doing").open("r+b") as file:
        doing = mmap.mmap(file.fileno(), 0)

    def note(frame, event, function):
        if function is time.sleep and frame.f_code.co_name == "train":
            doing[rank] = WORKING if event == "c_call" else IDLE
        elif frame.f_code.co_name in ("all_reduce", "barrier") and event in ("call", "return"):
            doing[rank] = WAITING if event == "call" else IDLE

    os.register_at_fork(after_in_child=lambda: sys.setprofile(None))
    sys.setprofile(note)
    runpy.run_path(str(Path(__file__).with_name("torchjob_train.py")), run_name="__main__")


if __name__ == "__main__":
    main()

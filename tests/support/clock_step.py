"""Steps the wall clock of one process, and not the machine's."""

import subprocess
import sys
from pathlib import Path


class WallClock:
    def __init__(self, folder):
        self._file, library = Path(folder, "clock-step"), Path(folder, "clock_step.so")
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        self._file.write_bytes(bytes(8))
        self.variables = {"LD_PRELOAD": str(library), "CLOCK_STEP": str(self._file)}

    def set(self, seconds_ahead):
        with self._file.open("r+b") as file:
            file.write(seconds_ahead.to_bytes(8, sys.byteorder, signed=True))

"""Starts the child with as little loaded as it can do with."""

import sys
from types import SimpleNamespace


def launch(parent: int) -> None:
    # pynvml opens the library by name, yet imports this, and with it 2 MiB of other modules.
    sys.modules["ctypes.util"] = SimpleNamespace(find_library=lambda _: None)  # type: ignore[assignment]
    from gpumond.sources.nvml.child import main

    main(parent)

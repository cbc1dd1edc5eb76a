"""gpumond's own recordings."""

FORMAT, VERSION = "gpumond-recording", 1


def is_recording(first_line: str) -> bool:
    return first_line.lstrip().startswith("{") and f'"{FORMAT}"' in first_line

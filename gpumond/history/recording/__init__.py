"""gpumond's own recordings."""

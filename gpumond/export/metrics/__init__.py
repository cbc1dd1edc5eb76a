"""gpumond's own metrics, one subject a module."""

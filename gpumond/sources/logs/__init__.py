"""Frames from files: nvidia-smi logs as people save them, and our own recordings."""

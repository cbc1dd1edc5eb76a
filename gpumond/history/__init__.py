"""Frames from the past: GPU logs as people save them, and our own recordings."""

"""Wiring, pacing, signals and systemd."""

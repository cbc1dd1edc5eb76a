"""The commands that read logs, recordings, traces and dumps."""

"""Launches a program and records its GPUs."""

"""Readings from NVML, the demo node or a log file."""

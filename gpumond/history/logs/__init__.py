"""Readers of the logs that nvidia-smi and scripts write."""

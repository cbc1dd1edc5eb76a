"""NVML, kept in a child process because its calls can hang or crash."""

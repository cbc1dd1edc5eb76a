"""Live readings, from NVML or the demo node."""

"""A simulated node of 8 GPUs with NVLink and jobs."""

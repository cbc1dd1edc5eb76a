"""From samples of ranks' processes to who holds the job up, why, and at which line."""

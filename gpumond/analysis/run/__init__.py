"""What a run's GPUs did, summed from the detector's verdicts."""

"""Gets GPUs back from hung and idle jobs: a policy, a decision for each job, and the acts."""

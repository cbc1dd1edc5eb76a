"""The report on a run or a job, and on several runs together."""

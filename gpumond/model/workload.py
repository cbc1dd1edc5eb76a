"""A Kubernetes workload's id is NAMESPACE/NAME. Its account is the namespace; it has no user."""

HIDDEN = "hidden/"  # how the id begins for a client that may not see names


def is_workload(job_id: str | None) -> bool:
    return "/" in (job_id or "")

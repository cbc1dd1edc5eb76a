"""Why the names of users, accounts and processes are missing, and what to set."""

UNTRUSTED = (
    "names of users, accounts, pods and processes go only to loopback, to authenticated clients "
    "and to web.trusted-clients"
)
TRUST = (
    "Add Prometheus's address to web.trusted-clients and reload gpumond, or give Prometheus a "
    "password or a client certificate in web.config.file."
)
_PRIVATE = (
    "the scheduler keeps jobs private (Kubernetes always does; Slurm with PrivateData=jobs, or "
    "with no readable slurm.conf)"
)
PRIVATE_JOBS = f"{_PRIVATE}, so a local user sees only their own names"
PRIVATE_TEXTFILE = f"{_PRIVATE}, so the textfile has no names"
AUTHENTICATE = (
    "For a Prometheus on this node, scrape the port with a password or a client certificate from "
    "web.config.file."
)
NOT_IN_PROMETHEUS = (
    "Nodes give names only to clients that they trust: add Prometheus's address to "
    "web.trusted-clients on each node, or give it a password or a client certificate. "
    "metrics.hide-users hides them from every client."
)

"""What the nodes say now of the jobs that hang or are idle."""

from collections.abc import Mapping
from typing import NamedTuple, cast

from gpumond.history.prometheus.client import Client
from gpumond.history.prometheus.promql import Labels
from gpumond.model.errors import UserError
from gpumond.model.grouping import grouped
from gpumond.model.stop import Sign, Stacks, Stop

_QUERIES = {
    "nodes": "gpumond_info",
    "findings": "group by (cluster, instance, job_id, kind) "
    '(gpumond_finding{kind=~"hang|idle_allocation", job_id!=""})',
    "owners": "gpumond_job_info",
    # In one query, so that all are of the same scrape.
    "stops": '{__name__=~"gpumond_job_(stop|stop_check|quiet)_timestamp_seconds"}',
}


class NodeView(NamedTuple):
    """One node's account of one job."""

    node: str
    simulated: bool
    user: str  # empty where the node hides it
    findings: frozenset[str]  # their kinds
    stop: Stop | None


Views = Mapping[str, list[NodeView]]  # by job id, in the order of the nodes' names


def read_views(client: Client, cluster: str | None, own_cluster: str, now: float) -> Views:
    """Of the cluster with that label, or without one, of the scheduler's own."""
    found = client.instants(_QUERIES, now)
    if client.warnings:
        raise UserError(f"Prometheus gave a partial answer: {next(iter(client.warnings))}")
    label = _label({of["cluster"] for of, _ in found["nodes"]}, cluster, own_cluster)
    nodes, findings, owners, stops = (
        grouped(
            ((of["instance"], of["job_id"] if name != "nodes" else ""), (of, value))
            for of, value in found[name]
            if of["cluster"] == label
        )
        for name in _QUERIES
    )
    views = []
    for instance, job_id in sorted({*findings, *owners, *stops}):
        if about := [of for of, _ in nodes.get((instance, ""), ())]:
            key = instance, job_id
            view = NodeView(
                about[0]["node"],
                any(of["source"] != "nvml" for of in about),
                max((of["user"] for of, _ in owners.get(key, ())), default=""),
                frozenset(of["kind"] for of, _ in findings.get(key, ())),
                _stop(stops.get(key, [])),
            )
            views.append((job_id, view))
    return grouped(sorted(views, key=lambda pair: (pair[0], pair[1].node)))


def _label(labels: set[str], chosen: str | None, own: str) -> str:
    """Another cluster has the same job ids, and may have the same names of nodes."""
    if not labels:
        raise UserError("Prometheus has no fresh series of gpumond")
    fitting = [one for one in labels if one == chosen or (chosen is None and one.lower() == own)]
    if len(fitting) == 1 or (chosen is None and labels == {""}):
        return fitting[0] if fitting else ""
    known = ", ".join(sorted(map(repr, labels)))
    raise UserError(
        f"no nodes have the cluster label {own if chosen is None else chosen!r}; "
        f"give this cluster's with --cluster (Prometheus has {known})"
    )


def _stop(samples: list[tuple[Labels, float]]) -> Stop | None:
    # Of two scrapes of one node the later counts, which only shortens the stop and the quiet.
    latest = {of["__name__"]: (of, at) for of, at in sorted(samples, key=lambda one: one[1])}
    try:
        (_, since), (check, checked), (quiet, quiet_since) = (
            latest[f"gpumond_job_{name}_timestamp_seconds"]
            for name in ("stop", "stop_check", "quiet")
        )
    except KeyError:
        return None
    sign, stacks = cast(Sign, quiet["sign"]), cast(Stacks, check["stacks"])
    return Stop(since, checked, quiet_since, sign or None, stacks or None)

"""This node's pods as the API server has them, and the workload that each belongs to."""

import re
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlencode

from msgspec import Raw, Struct, convert, field

from gpumond.jobs.kubernetes.api import MOST_BYTES, SECONDS, Api, ApiError, parse
from gpumond.jobs.kubernetes.kubelet import PodName

WATCH_SECONDS = 60  # the server then ends the watch, so a longer silence is a dead connection
_PODS = "/api/v1/pods"
_JOB_GROUPS = "batch", "batch.volcano.sh", "kubeflow.org"


class Pod(NamedTuple):
    uid: str  # as its cgroup has it
    workload: str  # its name, or else the pod's
    run: str  # differs for a workload that is made again; empty if the pod does not say
    phase: str
    deleted: bool  # and is being stopped
    runs_slurm: bool

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def job_id(self, name: PodName) -> str:
        """The namespace is the pod's own, so no label leads out of it."""
        return f"{name.namespace}/{self.workload}"


Pods = dict[PodName, Pod]


class _Labels(Struct, frozen=True):
    jobset: str = field(default="", name="jobset.sigs.k8s.io/jobset-name")
    jobset_uid: str = field(default="", name="jobset.sigs.k8s.io/jobset-uid")
    leader_set: str = field(default="", name="leaderworkerset.sigs.k8s.io/name")
    leader_group: str = field(default="", name="leaderworkerset.sigs.k8s.io/group-index")
    slinky: str = field(default="", name="nodeset.slinky.slurm.net/name")


class _Annotations(Struct, frozen=True):
    static_uid: str = field(default="", name="kubernetes.io/config.mirror")


class _Owner(Struct, rename="camel"):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class _Metadata(Struct, rename="camel"):
    namespace: str = ""
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    deletion_timestamp: str | None = None
    labels: _Labels = _Labels()
    annotations: _Annotations = _Annotations()
    owner_references: tuple[_Owner, ...] = ()


class _Security(Struct, frozen=True):
    privileged: bool = False


class _Container(Struct, rename="camel"):
    security_context: _Security = _Security()


class _Spec(Struct, frozen=True):
    containers: tuple[_Container, ...] | None = None


class _Status(Struct, frozen=True):
    phase: str = ""


class _Pod(Struct):
    metadata: _Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()


class _List(Struct):
    metadata: _Metadata
    items: list[_Pod]


class _Event(Struct):
    type: str
    object: Raw


class _Failure(Struct):
    code: int = 0


def watch_pods(api: Api, node: str) -> Iterator[Pods]:
    """All the pods, after each event. It ends when they must be listed again."""
    selector = f"spec.nodeName={node}"
    # Asking for version 0 lets the server answer from its cache.
    found = api.get(_PODS, _List, fieldSelector=selector, resourceVersion="0")
    pods, version = dict(map(_reduced, found.items)), found.metadata.resource_version
    query = {"fieldSelector": selector, "watch": "1", "allowWatchBookmarks": "1"}
    query["timeoutSeconds"] = str(WATCH_SECONDS)
    try:
        while True:
            path = f"{_PODS}?{urlencode(query | {'resourceVersion': version})}"
            before, began = version, time.monotonic()
            with api.request(path, seconds=WATCH_SECONDS + SECONDS) as answer:
                yield pods  # only now, so that a server that refuses watches never seems well
                while line := answer.readline(MOST_BYTES):
                    pods, version = _after(parse(line, _Event), pods)
                    yield pods
            if version == before and time.monotonic() - began < WATCH_SECONDS / 2:
                return  # the server drops watches, so our caller must pause
    except ApiError as error:
        if error.status != HTTPStatus.GONE:
            raise


def job_id_of(document: object) -> str:
    """Of a pod as kubectl prints it."""
    name, pod = _reduced(convert(document, _Pod))
    return pod.job_id(name)


def _after(event: _Event, pods: Pods) -> tuple[Pods, str]:
    if event.type == "ERROR":
        code = parse(event.object, _Failure).code
        raise ApiError(f"the API server ended the watch of pods with {code}", code)
    changed = parse(event.object, _Pod)
    name, pod = _reduced(changed)
    if event.type == "DELETED":
        pods = {other: one for other, one in pods.items() if other != name}
    elif event.type != "BOOKMARK":
        pods = pods | {name: pod}
    return pods, changed.metadata.resource_version


def _reduced(pod: _Pod) -> tuple[PodName, Pod]:
    about = pod.metadata
    # A static pod's UID has no dashes, so this annotation cannot claim any other pod's processes.
    is_static = re.fullmatch("[0-9a-f]{32}", about.annotations.static_uid)
    # Slinky's slurmd is privileged. The label alone would let anyone speak for Slurm.
    privileged = any(one.security_context.privileged for one in pod.spec.containers or ())
    return PodName(about.namespace, about.name), Pod(
        about.annotations.static_uid if is_static else about.uid,
        *_workload(about),
        pod.status.phase,
        about.deletion_timestamp is not None,
        bool(about.labels.slinky) and privileged,
    )


def _workload(pod: _Metadata) -> tuple[str, str]:
    """Its name and run. A label counts only under the controller that such pods have."""
    labels, owner = pod.labels, next((o for o in pod.owner_references if o.controller), _Owner())
    if owner.kind == "Job" and labels.jobset:
        return labels.jobset, labels.jobset_uid
    if owner.kind == "StatefulSet" and labels.leader_set and labels.leader_group:
        return f"{labels.leader_set}-{labels.leader_group}", ""
    is_job = owner.kind.endswith("Job") and owner.api_version.partition("/")[0] in _JOB_GROUPS
    # The server does not check an owner's name, as it does labels and the names of pods.
    if is_job and re.fullmatch(r"[a-z0-9][-.a-z0-9]{0,252}", owner.name):
        return owner.name, owner.uid[:36]
    return pod.name, pod.uid

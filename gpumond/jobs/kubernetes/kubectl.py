"""Finds a running workload with the user's own kubectl, and runs a task in each of its pods."""

import json
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gpumond.host.programs import main_command
from gpumond.jobs.kubernetes.pods import job_id_of
from gpumond.jobs.kubernetes.relay import AT_ONCE, Target
from gpumond.model.errors import UserError
from gpumond.model.grouping import grouped
from gpumond.model.text import abridged, printable

LIST_SECONDS = 120.0
DEBUG_PREFIX = "gpumond"  # of the name of an ephemeral container that the user has added for us

Pod = dict[str, Any]  # as the API server gives it

_JOB_ID = re.compile(r"(?:([a-z0-9][-a-z0-9]{0,62})/)?([A-Za-z0-9][-.\w]{0,300})", re.ASCII)
_INDEX_LABELS = (
    "batch.kubernetes.io/job-completion-index",
    "training.kubeflow.org/replica-index",
    "leaderworkerset.sigs.k8s.io/worker-index",
    "volcano.sh/task-index",
    "jobset.sigs.k8s.io/job-index",
    "apps.kubernetes.io/pod-index",
)


class Workload:
    """Each of its `nodes` is a pod, or POD/CONTAINER where a pod has several with GPUs."""

    node_noun, at_once = "pod", AT_ONCE
    start_seconds = 90.0  # to send our code there and compile it, on a slow link or a busy node

    def __init__(self, typed: str) -> None:
        self.id, pods = _find(typed)
        pods = [pod for pod in pods if _gpu_containers(pod)] or pods  # not a launcher's pod
        self._targets = {target.node: target for pod in pods for target in _targets(pod)}
        self.nodes = list(self._targets)
        if all(problems := [target.problem for target in self._targets.values()]):
            raise UserError(f"{self.id} has no running pod; {self.nodes[0]}: {problems[0]}")
        self.indexes: Mapping[str, int] = _indexes(pods)

    def run(self, command: Callable[[str], Sequence[str]]) -> Iterator["subprocess.Popen[bytes]"]:
        _python, _flag, *program = command(self.id)
        # An argument each, since the kernel limits the length of one.
        plan = (json.dumps(part) for part in (program, *map(self._targets.get, self.nodes)))
        yield subprocess.Popen(
            [*main_command("gpumond.jobs.kubernetes.relay"), *plan],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def users_jobs() -> dict[str, str]:
    """The running GPU workloads in the current namespace, each with the name of a pod."""
    pods = (pod for pod in _pods(None) if pod["status"].get("phase") == "Running")
    return {job_id_of(pod): pod["metadata"]["name"] for pod in pods if _gpu_containers(pod)}


def _find(typed: str) -> tuple[str, list[Pod]]:
    """The workload of this name, or else that of the pod of this name, with its live pods."""
    if not (match := _JOB_ID.fullmatch(typed)):
        raise UserError(f"{typed!r} is no workload: give NAMESPACE/NAME, or a name alone")
    namespace, name = match.groups()
    pods = _pods(namespace)
    jobs = grouped((job_id_of(pod), pod) for pod in pods)
    named = [job for job in jobs if job.partition("/")[2] == name]
    named += [job_id_of(pod) for pod in pods if pod["metadata"]["name"] == name]
    # The daemon gives this ending to a lone pod that has the name of a workload.
    if not named and (lone := [p for p in pods if f"{p['metadata']['name']}.pod" == name]):
        named = [f"{lone[0]['metadata']['namespace']}/{name}"]
        jobs[named[0]] = lone
    if not named:
        where = f"namespace {namespace}" if namespace else "kubectl's current namespace"
        others = abridged(job for job, its in jobs.items() if any(map(_gpu_containers, its)))
        hint = f"; those with GPUs are {others}" * bool(others)
        raise UserError(f"no workload or pod in {where} is named {name}{hint}")
    live = [p for p in jobs[named[0]] if p["status"].get("phase") not in ("Succeeded", "Failed")]
    if not live:
        raise UserError(f"the pods of {named[0]} have ended, so it has no ranks to see")
    return named[0], sorted(live, key=lambda pod: pod["metadata"]["name"])


def _pods(namespace: str | None) -> list[Pod]:
    scope = [f"--namespace={namespace}"] if namespace else []
    try:
        done = subprocess.run(
            ["kubectl", "get", "pods", *scope, "--output=json"],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=LIST_SECONDS,
        )
        if done.returncode:
            said = printable(done.stderr.strip().rpartition("\n")[2][:400])
            raise UserError(f"kubectl cannot list the pods: {said}")
        pods: list[Pod] = json.loads(done.stdout)["items"]
        return pods
    except OSError as error:
        raise UserError(f"a workload needs kubectl on PATH: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise UserError(f"`kubectl get pods` gave no answer in {LIST_SECONDS:g} s") from None
    except (ValueError, LookupError, TypeError):
        raise UserError("`kubectl get pods` did not print a list of pods") from None


def _gpu_containers(pod: Pod) -> list[str]:
    """A claim's devices are not named in the pod, so any claim counts."""

    def has_gpu(resources: dict[str, Any]) -> bool:
        asked = (name for name, number in resources.get("limits", {}).items() if number != "0")
        return bool(resources.get("claims")) or any(n.startswith("nvidia.com/") for n in asked)

    return [one["name"] for one in pod["spec"]["containers"] if has_gpu(one.get("resources", {}))]


def _targets(pod: Pod) -> Iterator[Target]:
    about, spec, status = pod["metadata"], pod["spec"], pod["status"]
    default = about.get("annotations", {}).get("kubectl.kubernetes.io/default-container")
    containers = _gpu_containers(pod) or [default or spec["containers"][0]["name"]]
    listed = status.get("containerStatuses", []) + status.get("ephemeralContainerStatuses", [])
    states = {one["name"]: one.get("state", {}) for one in listed}
    helpers = {
        one.get("targetContainerName"): one["name"]
        for one in spec.get("ephemeralContainers", ())
        if one["name"].startswith(DEBUG_PREFIX) and "running" in states.get(one["name"], ())
    }
    shares_pids = spec.get("shareProcessNamespace") or spec.get("hostPID")
    for name in containers:
        yield Target(
            node=about["name"] + f"/{name}" * (len(containers) > 1),
            namespace=about["namespace"],
            pod=about["name"],
            container=helpers.get(name, name),
            mount=f"/{about['uid']}/containers/{name}/" if shares_pids else "",
            problem=_problem(status, states.get(name, {})),
        )


def _problem(status: dict[str, Any], state: dict[str, Any]) -> str:
    """Why a container in this state cannot be looked into."""
    if "running" in state:
        return ""
    causes = *state.values(), *status.get("conditions", ())
    reason = next(filter(None, (one.get("reason") for one in causes)), "")
    fact = "it is pending" if status.get("phase") == "Pending" else "its container is not running"
    return f"{fact} ({printable(reason)})" if reason else fact


def _indexes(pods: list[Pod]) -> dict[str, int]:
    """By the first label that gives each pod a number of its own."""
    for label in _INDEX_LABELS:
        given = {p["metadata"]["name"]: p["metadata"].get("labels", {}).get(label) for p in pods}
        numbers = {pod: int(text) for pod, text in given.items() if text and text.isdecimal()}
        if len(set(numbers.values())) == len(pods):
            return numbers
    return {}

"""Gives this node a condition and a taint for a GPU's fault, and takes them off again."""

import json
import time
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from gpumond.jobs.kubernetes.api import Api, ApiError
from gpumond.jobs.settings import KubernetesSettings
from gpumond.model.errors import UserError

TAINT, CONDITION = "gpumond/gpu-fault", "GpumondGpuFault"
TRIES = 3
LONGEST_MESSAGE = 1000


def mark(settings: KubernetesSettings, node: str, fault: str, reason: str) -> bool:
    """As Scheduler.mark."""
    api, path = Api(settings), f"/api/v1/nodes/{quote(node, safe='')}"
    changed, problems = False, []
    for way, change in ("taint", _set_taint), ("condition", _set_condition):
        try:
            changed |= way in settings.on_fault and change(api, path, fault, reason)
        except (ApiError, ValueError) as error:  # the other way may still be allowed
            problems.append(f"cannot set the {way}: {error}")
    if problems:
        raise UserError("; ".join(problems))
    return changed


def _set_taint(api: Api, path: str, fault: str, reason: str, tries: int = TRIES) -> bool:
    node = api.get(path, dict[str, Any])
    taints = node["spec"].get("taints", [])
    ours = [{"key": TAINT, "value": fault, "effect": "NoSchedule"}] if fault else []
    if [one for one in taints if one["key"] == TAINT] == ours:
        return False
    others = [one for one in taints if one["key"] != TAINT]
    # A patch replaces the whole list. The version has it refused if another has changed it since.
    version = {"resourceVersion": node["metadata"]["resourceVersion"]}
    try:
        _patch(api, path, {"metadata": version, "spec": {"taints": others + ours}})
    except ApiError as error:
        if error.status != HTTPStatus.CONFLICT or tries == 1:
            raise
        return _set_taint(api, path, fault, reason, tries - 1)
    return True


def _set_condition(api: Api, path: str, fault: str, reason: str) -> bool:
    conditions = api.get(path, dict[str, Any])["status"].get("conditions", [])
    old: dict[str, str] = next((one for one in conditions if one["type"] == CONDITION), {})
    status, word = str(bool(fault)), fault.title().replace("_", "") or "NoFault"
    if (old.get("status"), old.get("reason")) == (status, word):
        return False
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    new = {"type": CONDITION, "status": status, "reason": word, "lastHeartbeatTime": now}
    new["message"] = reason[:LONGEST_MESSAGE] or "No GPU has a fault that takes the node out of use"
    if old.get("status") != status:
        new["lastTransitionTime"] = now
    _patch(api, f"{path}/status", {"status": {"conditions": [new]}})  # merged by their type
    return True


def _patch(api: Api, path: str, patch: object) -> None:
    body = json.dumps(patch).encode()
    with api.request(path, "PATCH", body, "application/strategic-merge-patch+json") as answer:
        answer.read()

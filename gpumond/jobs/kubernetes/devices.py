"""Which GPU or MIG instance each of the kubelet's device ids means."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from gpumond.jobs.kubernetes.api import Api, ApiError
from gpumond.model.gpu import Gpu
from gpumond.model.job import Hold

DRA_DRIVER = "gpu.nvidia.com"
_DRA_VERSIONS = "v1", "v1beta2", "v1beta1"
# GKE's plugin goes by the device's minor. A time slice ends in /vgpuN there, and in ::N elsewhere.
_GKE = re.compile(r"nvidia([0-9]{1,4})(?:/gi([0-9]{1,4}))?(?:/vgpu[0-9]+)?")
_OLD_MIG = re.compile(r"MIG-(GPU-[^/]+)/([0-9]{1,4})/[0-9]+")  # before driver 470


class Device(NamedTuple):
    container: str
    id: str
    claimed: bool = False  # through DRA, where the id is a name in a ResourceSlice


def is_gpu(resource: str, device_id: str) -> bool:
    """A site may rename the resource, and NVIDIA's network cards are under nvidia.com too."""
    named = resource.startswith(("nvidia.com/gpu", "nvidia.com/mig-"))
    return named or device_id.startswith(("GPU-", "MIG-")) or bool(_GKE.fullmatch(device_id))


def holds_of(device: Device, gpus: Sequence[Gpu], uuids: Mapping[str, str]) -> list[Hold]:
    """Empty if it is not known. `uuids` are those of `claimable`."""
    name = uuids.get(device.id, "") if device.claimed else device.id.partition("::")[0]
    number = None
    if parts := _GKE.fullmatch(name):
        gpus, number = [gpu for gpu in gpus if gpu.card.minor == int(parts[1])], parts[2]
    elif parts := _OLD_MIG.fullmatch(name):
        gpus, number = [gpu for gpu in gpus if gpu.card.uuid == parts[1]], parts[2]
    whole = [gpu for gpu in gpus if gpu.card.uuid == name or (parts and number is None)]
    return [Hold(gpu.card.key) for gpu in whole] or [
        Hold(gpu.card.key, one.uuid)
        for gpu in gpus
        for one in gpu.instances
        if one.uuid == name or str(one.gpu_instance) == number
    ]


class _Device(Struct):
    name: str = ""
    attributes: dict[str, dict[str, Any]] = {}  # each has one value, under the name of its type
    basic: "_Device | None" = None  # v1beta1 has the attributes here


class _Spec(Struct):
    devices: list[_Device] | None = None


class _Slice(Struct):
    spec: _Spec


class _Slices(Struct):
    items: list[_Slice]


def claimable(api: Api, node: str) -> dict[str, str]:
    """The UUID of each device that NVIDIA's DRA driver offers on this node, by its name."""
    selector = f"spec.nodeName={node},spec.driver={DRA_DRIVER}"
    for version in _DRA_VERSIONS:
        try:
            path = f"/apis/resource.k8s.io/{version}/resourceslices"
            slices = api.get(path, _Slices, fieldSelector=selector, resourceVersion="0")
            break
        except ApiError as error:
            if error.status != 404 or version == _DRA_VERSIONS[-1]:
                raise
    return {
        device.name: uuid.get("string", "")
        for one in slices.items
        for device in one.spec.devices or ()
        if (uuid := (device.basic or device).attributes.get("uuid"))
    }

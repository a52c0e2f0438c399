"""What a Kubernetes job is to be: the options, parsed and checked once."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from dataprep.runtime.userfile import Bundle
from readers.errors import DataprepError, require
from trainer.distribute.peering import KEY_VARIABLE

# With "-tensorboard" after it, a name must still fit the 63 characters of a DNS label.
MAX_NAME_LENGTH = 50
# TF_CONFIG lists every pod, and Linux allows 128 KiB in one environment variable.
MAX_PODS = 1000
# A Secret holds 1 MiB.
MAX_UPLOAD_BYTES = 1_000_000

INDEX_VARIABLE = "DATAPREP_POD_INDEX"
_DEFAULT_REQUESTS = {"cpu": "1", "memory": "2Gi"}
_RESOURCE_NAMES = {"gpu": "nvidia.com/gpu", "disk": "ephemeral-storage"}
_SHARED_RESOURCES = ("cpu", "memory", "ephemeral-storage")
_QUANTITY = re.compile(r"(\d+\.?\d*|\.\d+)([KMGTPE]i|[mkMGTPE]|e\d\d?)?", re.ASCII)
_CREDENTIAL = re.compile(
    r"(^|[_-])(secret|password|passwd|token|(secret|access|api|private)[_-]?key)$", re.IGNORECASE
)
_VOLUME_SOURCES = ("claim_name", "host_path", "secret", "config_map")
_VOLUME_KEYS = (*_VOLUME_SOURCES, "mount_path", "sub_path", "read_only", "type")


@dataclass(frozen=True)
class Role:
    """The pods that do one part of a job: its chief, its workers or its servers."""

    name: str
    count: int
    resources: dict[str, dict[str, str]]
    priority_class: str | None = None


@dataclass(frozen=True)
class Volume:
    """A pod's volume (`source`) and a container's `mount` of it, each without its name."""

    source: dict[str, Any]
    mount: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """A training job. The first of `roles` leads: the job has ended when that role has."""

    name: str
    image: str
    roles: tuple[Role, ...]
    train_arguments: tuple[str, ...]
    namespace: str | None = None
    volumes: tuple[Volume, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    image_pull_policy: str | None = None
    image_pull_secrets: tuple[str, ...] = ()
    restart_policy: str = "Never"
    pod_restarts: int = 6
    service_account: str | None = None
    fs_group: int | None = None
    tensorboard_log_dir: str | None = None
    upload: Bundle | None = None
    open_ports: bool = False

    def __post_init__(self) -> None:
        check_name(self.name)
        if not re.fullmatch(r"\S+", self.image):
            raise DataprepError(f"--image must be an image's name, got {self.image!r}.")
        if (pods := sum(role.count for role in self.roles)) > MAX_PODS:
            raise DataprepError(f"A job has at most {MAX_PODS} pods; this one has {pods}.")
        for key in self.env:
            if key in ("TF_CONFIG", INDEX_VARIABLE, KEY_VARIABLE):
                raise DataprepError(f"--env {key}: the job is given its own. Leave it out.")
            if not re.fullmatch(r"[A-Za-z_][\w.-]*", key, re.ASCII):
                raise DataprepError(f"--env: {key!r} is not a variable's name.")
        refuse_credentials("--env", self.env)
        paths = [volume.mount["mountPath"] for volume in self.volumes]
        if twice := [path for path in paths if paths.count(path) > 1]:
            raise DataprepError(f"Two volumes are mounted at {twice[0]}. Give each its own path.")
        if self.upload and (size := sum(map(len, self.upload.files.values()))) > MAX_UPLOAD_BYTES:
            raise DataprepError(
                f"--upload-model: {', '.join(self.upload.files)} come to {size:,} bytes, and a "
                f"Secret holds {MAX_UPLOAD_BYTES:,}. Put them on a volume or in the image, "
                "and use --model."
            )

    @property
    def uses_servers(self) -> bool:
        return any(role.name == "ps" for role in self.roles)


def check_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name):
        raise DataprepError(
            f"A job's name becomes part of host names, so {name!r} won't do. Use up to "
            f"{MAX_NAME_LENGTH} lower-case letters, digits and dashes, with a letter first and "
            "no dash last."
        )


def refuse_credentials(option: str, keys: Iterable[str]) -> None:
    for key in keys:
        if _CREDENTIAL.search(key):
            raise DataprepError(
                f"{option} {key} looks like a credential, and anyone who can list pods would "
                "see it. Put it in a Secret as an environment variable, and give --secret NAME."
            )


def parse_role(
    name: str, count: int, request: str | None, limit: str | None, priority_class: str | None
) -> Role:
    """Make a role from its options. `request` and `limit` are like "cpu=2,memory=8Gi,gpu=1"."""
    limits = _parse_resources(f"--{name}-resource-limit", limit or "")
    requests = {key: value for key, value in _DEFAULT_REQUESTS.items() if key not in limits}
    requests |= _parse_resources(f"--{name}-resource-request", request or "")
    for key, value in requests.items():
        if key not in _SHARED_RESOURCES:
            # Kubernetes refuses a device that is requested without an equal limit.
            limits.setdefault(key, value)
        if key in limits and _amount(value) > _amount(limits[key]):
            raise DataprepError(
                f"The {name} pods request {key}={value}, over their limit of {limits[key]}. "
                f"Raise --{name}-resource-limit."
            )
    resources = {"requests": requests, "limits": limits}
    return Role(name, count, {key: part for key, part in resources.items() if part}, priority_class)


def _parse_resources(option: str, text: str) -> dict[str, str]:
    resources = {}
    for given, value in _pairs(option, text).items():
        key = _RESOURCE_NAMES.get(given, given)
        if key not in _SHARED_RESOURCES and "/" not in key and not key.startswith("hugepages-"):
            raise DataprepError(
                f"{option}: {given!r} is no resource. Use cpu, memory, disk, gpu, or a full name "
                "such as amd.com/gpu."
            )
        if not _QUANTITY.fullmatch(value):
            raise DataprepError(
                f"{option}: {given}={value} is no quantity. Write it like 2, 500m, 512Mi or 4Gi."
            )
        if key in ("memory", "ephemeral-storage") and 0 < _amount(value) < 1_000_000:
            raise DataprepError(
                f"{option}: to Kubernetes, {given}={value} is {float(_amount(value)):g} bytes. "
                "Give the unit as Mi or Gi."
            )
        resources[key] = value
    return resources


def _amount(quantity: str) -> Decimal:
    return require("kubernetes.utils", "k8s").parse_quantity(quantity)


def parse_volumes(texts: Iterable[str]) -> tuple[Volume, ...]:
    """Parse texts like "claim_name=data,mount_path=/data". A text may join several with ";"."""
    return tuple(_parse_volume(one) for text in texts for one in text.split(";") if one.strip())


def _parse_volume(text: str) -> Volume:
    fields = {key.replace("-", "_"): value for key, value in _pairs("--volume", text).items()}
    if unknown := [key for key in fields if key not in _VOLUME_KEYS]:
        raise DataprepError(f"--volume: {unknown[0]!r} is none of {', '.join(_VOLUME_KEYS)}.")
    kinds = [key for key in _VOLUME_SOURCES if key in fields]
    if len(kinds) != 1 or not fields.get("mount_path", "").startswith("/"):
        raise DataprepError(
            f"--volume {text}: give one of {', '.join(_VOLUME_SOURCES)}, and an absolute "
            "mount_path, as in claim_name=data,mount_path=/data."
        )
    if "type" in fields and kinds != ["host_path"]:
        raise DataprepError(f"--volume {text}: only a host_path has a type.")
    read_only = fields.get("read_only", "false").lower()
    if read_only not in ("true", "false"):
        raise DataprepError(f"--volume {text}: read_only is true or false.")
    value = fields[kinds[0]]
    source = {
        "claim_name": {"persistentVolumeClaim": {"claimName": value}},
        "host_path": {"hostPath": {"path": value, "type": fields.get("type")}},
        "secret": {"secret": {"secretName": value}},
        "config_map": {"configMap": {"name": value}},
    }[kinds[0]]
    mount = {
        "mountPath": fields["mount_path"].rstrip("/") or "/",
        "subPath": fields.get("sub_path"),
        "readOnly": read_only == "true" or None,
    }
    return Volume(source, mount)  # type: ignore[arg-type]


def _pairs(option: str, text: str) -> dict[str, str]:
    pairs = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if not value:
            raise DataprepError(f"{option}: write {item.strip()!r} as KEY=VALUE.")
        if key in pairs:
            raise DataprepError(f"{option}: {key} is given twice in {text!r}.")
        pairs[key] = value
    return pairs

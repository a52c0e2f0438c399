"""The Kubernetes objects of a job, as plain dicts.

Each role is an Indexed Job, whose pods a headless Service gives lasting host names.
"""

from __future__ import annotations

import base64
import json
import secrets
from pathlib import PurePosixPath
from typing import Any

from jobs.k8s.spec import INDEX_VARIABLE, JobSpec, Role, Volume
from trainer.distribute.peering import KEY_VARIABLE

Object = dict[str, Any]

JOB_LABEL = "app.kubernetes.io/instance"
ROLE_LABEL = "app.kubernetes.io/component"
OURS = {"app.kubernetes.io/name": "dataprep"}
INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"
# Names the job's Secrets, since the right to list Secrets is the right to read them all.
SECRETS_ANNOTATION = "dataprep/secrets"
UPLOAD_FOLDER = "/etc/dataprep/model"
_PORT = 2222
_TENSORBOARD_PORT = 6006


def job_objects(spec: JobSpec) -> list[Object]:
    """Build a job's objects in the order of their creation, in which the pods come last."""
    own_secrets = [] if spec.open_ports else [_secret(spec, "key", {"key": _new_key()})]
    if spec.upload:
        files = {f"file-{n}": content for n, content in enumerate(spec.upload.files.values())}
        own_secrets.append(_secret(spec, "model", files))
    policy = _network_policy(spec)
    names = ",".join(one["metadata"]["name"] for one in own_secrets)
    policy["metadata"]["annotations"] = {SECRETS_ANNOTATION: names}
    objects = [policy, _headless_service(spec), *own_secrets]
    if spec.uses_servers and not spec.service_account:
        objects += _right_to_read_jobs(spec)
    objects += [_indexed_job(spec, role) for role in spec.roles]
    if spec.tensorboard_log_dir:
        objects += _tensorboard(spec, spec.tensorboard_log_dir)
    return _without_blanks(objects)


def labels(name: str, role: str | None = None) -> dict[str, str]:
    return {**OURS, JOB_LABEL: name, **({ROLE_LABEL: role} if role else {})}


def outlives_pods(path: str, objects: list[Object]) -> bool:
    """Return whether `path` is on a writable volume of the leading pod."""
    pod = next(one for one in objects if one["kind"] == "Job")["spec"]["template"]["spec"]
    mounts = [mount for one in pod["containers"] for mount in one.get("volumeMounts", ())]
    return any(
        PurePosixPath(path).is_relative_to(mount["mountPath"]) and not mount.get("readOnly")
        for mount in mounts
    )


def _object(
    spec: JobSpec, version: str, kind: str, role: str | None = None, /, **body: Any
) -> Object:
    metadata = {
        "name": f"{spec.name}-{role}" if role else spec.name,
        "namespace": spec.namespace,
        "labels": labels(spec.name, role),
    }
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def _network_policy(spec: JobSpec) -> Object:
    roles = {"key": ROLE_LABEL, "operator": "In", "values": [role.name for role in spec.roles]}
    peers = {"matchLabels": labels(spec.name), "matchExpressions": [roles]}
    policy = {
        "podSelector": peers,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": peers}]}],
    }
    return _object(spec, "networking.k8s.io/v1", "NetworkPolicy", spec=policy)


def _headless_service(spec: JobSpec) -> Object:
    service = {
        "clusterIP": "None",
        # A sidecar's readiness must not decide whether peers find each other.
        "publishNotReadyAddresses": True,
        "selector": labels(spec.name),
        "ports": [{"name": "tensorflow", "port": _PORT}],
    }
    return _object(spec, "v1", "Service", spec=service)


def _new_key() -> bytes:
    return secrets.token_hex(32).encode()


def _secret(spec: JobSpec, purpose: str, contents: dict[str, bytes]) -> Object:
    data = {name: base64.b64encode(content).decode() for name, content in contents.items()}
    # If a second `kubectl apply` changed the key, a pod that restarts would be refused.
    return _object(spec, "v1", "Secret", purpose, immutable=True, data=data)


def _upload_volume(spec: JobSpec) -> Volume:
    assert spec.upload
    # Keys can't hold slashes, so each file's path is given here.
    items = [{"key": f"file-{n}", "path": path} for n, path in enumerate(spec.upload.files)]
    source = {"secret": {"secretName": f"{spec.name}-model", "items": items}}
    return Volume(source, {"mountPath": UPLOAD_FOLDER, "readOnly": True})


def _right_to_read_jobs(spec: JobSpec) -> list[Object]:
    group = "rbac.authorization.k8s.io"
    rule = {
        "apiGroups": ["batch"],
        "resources": ["jobs"],
        "resourceNames": [f"{spec.name}-{role.name}" for role in spec.roles],
        "verbs": ["get"],
    }
    binding: Object = {
        "roleRef": {"apiGroup": group, "kind": "Role", "name": spec.name},
        "subjects": [{"kind": "ServiceAccount", "name": spec.name}],
    }
    return [
        _object(spec, "v1", "ServiceAccount"),
        _object(spec, f"{group}/v1", "Role", rules=[rule]),
        _object(spec, f"{group}/v1", "RoleBinding", **binding),
    ]


def _indexed_job(spec: JobSpec, role: Role) -> Object:
    job = {
        "completionMode": "Indexed",
        "completions": role.count,
        "parallelism": role.count,
        # Two pods with one index would answer to one host name, and write one checkpoint.
        "podReplacementPolicy": "Failed",
        **_failure_rules(spec, role),
        "template": _training_pod(spec, role),
    }
    return _object(spec, "batch/v1", "Job", role.name, spec=job)


def _failure_rules(spec: JobSpec, role: Role) -> Object:
    if spec.restart_policy == "OnFailure":
        # Kubernetes counts restarts in place only for the Job as a whole.
        return {"backoffLimit": spec.pod_restarts * role.count}
    can_be_spared = spec.uses_servers and role.name == "worker"
    preempted = {"type": "DisruptionTarget", "status": "True"}
    return {
        "backoffLimitPerIndex": spec.pod_restarts,
        "maxFailedIndexes": None if can_be_spared else 0,
        "podFailurePolicy": {"rules": [{"action": "Ignore", "onPodConditions": [preempted]}]},
    }


def _training_pod(spec: JobSpec, role: Role) -> Object:
    command = ["dataprep", "train", *spec.train_arguments]
    account = spec.service_account
    if spec.uses_servers:
        command = ["dataprep", "k8s", "supervise", spec.name, role.name, "--", *command]
        account = account or spec.name
    index = {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX_ANNOTATION}']"}}
    container = {
        "command": [_literal(word) for word in command],
        "ports": [{"name": "tensorflow", "containerPort": _PORT}],
        "resources": role.resources,
    }
    env: list[Object] = [
        {"name": INDEX_VARIABLE, "valueFrom": index},
        {"name": "TF_CONFIG", "value": _tf_config(spec, role)},
    ]
    if not spec.open_ports:
        key = {"secretKeyRef": {"name": f"{spec.name}-key", "key": "key"}}
        env.append({"name": KEY_VARIABLE, "valueFrom": key})
    return _pod(
        spec,
        role.name,
        container,
        env,
        subdomain=spec.name,
        restartPolicy=spec.restart_policy,
        priorityClassName=role.priority_class,
        serviceAccountName=account,
    )


def _tf_config(spec: JobSpec, role: Role) -> str:
    cluster = {
        one.name: [f"{spec.name}-{one.name}-{i}.{spec.name}:{_PORT}" for i in range(one.count)]
        for one in spec.roles
    }
    text = json.dumps({"cluster": cluster, "task": {"type": role.name, "index": None}})
    # The kubelet fills this in, so no shell stands between it and the command.
    return text.replace('"index": null', f'"index": $({INDEX_VARIABLE})')


def _tensorboard(spec: JobSpec, log_dir: str) -> list[Object]:
    role = "tensorboard"
    port = str(_TENSORBOARD_PORT)
    container = {
        "command": ["tensorboard", f"--logdir={_literal(log_dir)}", "--bind_all", "--port", port],
        "ports": [{"name": "http", "containerPort": _TENSORBOARD_PORT}],
        "resources": {"requests": {"cpu": "100m", "memory": "1Gi"}},
    }
    deployment = {
        "replicas": 1,
        "selector": {"matchLabels": labels(spec.name, role)},
        "template": _pod(spec, role, container, [], serviceAccountName=spec.service_account),
    }
    service = {
        "selector": labels(spec.name, role),
        "ports": [{"name": "http", "port": _TENSORBOARD_PORT}],
    }
    return [
        _object(spec, "apps/v1", "Deployment", role, spec=deployment),
        _object(spec, "v1", "Service", role, spec=service),
    ]


def _pod(spec: JobSpec, role: str, container: Object, env: list[Object], **fields: Any) -> Object:
    volumes, mounts = _volumes([*spec.volumes, *([_upload_volume(spec)] if spec.upload else [])])
    container = {
        "name": role,
        "image": spec.image,
        "imagePullPolicy": spec.image_pull_policy,
        **container,
        "env": env + [{"name": key, "value": _literal(text)} for key, text in spec.env.items()],
        "envFrom": [{"secretRef": {"name": name}} for name in spec.secrets],
        "volumeMounts": mounts,
        "securityContext": {"allowPrivilegeEscalation": False},
        # Lets `status` show why a pod failed.
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod = {
        **fields,
        "automountServiceAccountToken": bool(fields["serviceAccountName"]),
        # A Service called "odps" would otherwise set ODPS_* variables.
        "enableServiceLinks": False,
        # As process 1, Python would ignore SIGTERM and hold its node until it is killed.
        "shareProcessNamespace": True,
        "securityContext": {
            "fsGroup": spec.fs_group,
            # Otherwise each pod's start changes the group of every file again.
            "fsGroupChangePolicy": None if spec.fs_group is None else "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "imagePullSecrets": [{"name": name} for name in spec.image_pull_secrets],
        "containers": [container],
        "volumes": volumes,
    }
    return {"metadata": {"labels": labels(spec.name, role)}, "spec": pod}


def _volumes(volumes: list[Volume]) -> tuple[list[Object], list[Object]]:
    """List a pod's volumes and mounts. A pod that lists one claim twice would never start."""
    sources: list[Object] = []
    mounts = []
    for volume in volumes:
        if volume.source not in sources:
            sources.append(volume.source)
        mounts.append({"name": f"volume-{sources.index(volume.source)}", **volume.mount})
    return [{"name": f"volume-{n}", **source} for n, source in enumerate(sources)], mounts


def _literal(text: str) -> str:
    """Escape `$`, since Kubernetes expands $(NAME) in commands and variables."""
    return text.replace("$", "$$")


def _without_blanks(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_blanks(item) for key, item in value.items() if item not in (None, [])}
    return [_without_blanks(item) for item in value] if isinstance(value, list) else value

"""Creates, reads and deletes a job's objects through the official client."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobs.k8s.objects import SECRETS_ANNOTATION, Object, labels
from readers.errors import DataprepError, require

if TYPE_CHECKING:
    from kubernetes.client import ApiException, Configuration

# A kind -> its API class, and its name in that class's methods. Pods' owners come first.
_KINDS = {
    "Job": ("BatchV1Api", "job"),
    "Deployment": ("AppsV1Api", "deployment"),
    "Service": ("CoreV1Api", "service"),
    "ConfigMap": ("CoreV1Api", "config_map"),  # An upload of 0.1 may still lie in one.
    "Secret": ("CoreV1Api", "secret"),
    "RoleBinding": ("RbacAuthorizationV1Api", "role_binding"),
    "Role": ("RbacAuthorizationV1Api", "role"),
    "ServiceAccount": ("CoreV1Api", "service_account"),
    "NetworkPolicy": ("NetworkingV1Api", "network_policy"),
    "Pod": ("CoreV1Api", "pod"),
    "Event": ("CoreV1Api", "event"),
}
_FOR_SUPERVISION = ("ServiceAccount", "Role", "RoleBinding")
_REQUEST_SECONDS = 30
_SECONDS_FOR_PODS_TO_END = 120
FORBIDDEN, NOT_FOUND, _CONFLICT = 403, 404, 409
_REMEDIES = {
    401: "Log in to the cluster again, or choose another --context.",
    FORBIDDEN: "Ask the cluster's administrator for this right, or choose another --namespace.",
}


class RefusedError(DataprepError):
    """The API server answered a request with the HTTP error `status`."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class KubernetesApi:
    """A client for one namespace of the kubeconfig's cluster, or of this pod's cluster."""

    def __init__(
        self,
        *,
        namespace: str | None = None,
        kubeconfig: str | None = None,
        context: str | None = None,
    ) -> None:
        self._client = require("kubernetes.client", "k8s")
        configuration = self._client.Configuration()
        own_namespace = _configure(configuration, kubeconfig, context)
        self.namespace = namespace or own_namespace
        # A second try at a create that timed out would find the first one's object.
        configuration.retries = 0
        self._api = self._client.ApiClient(configuration)

    def submit(self, name: str, objects: list[Object]) -> None:
        """Create all the objects, or none."""
        if self.find("Job", labels(name)):
            raise DataprepError(
                f"The job {name} exists in the namespace {self.namespace}. Choose another "
                f"--name, or first run: dataprep k8s delete {name}"
            )
        for one in objects:
            # Only an administrator may bind a Role that doesn't exist yet.
            if one["kind"] != "RoleBinding":
                self._create(one, dry_run="All")
        created = []
        try:
            for one in objects:
                self._create(one)
                created.append(one)
        except BaseException as error:
            try:
                for one in reversed(created):
                    self._delete(one["kind"], one["metadata"]["name"])
            except DataprepError:
                error.add_note(f"A part of the job is left. Run: dataprep k8s delete {name}")
            raise

    def delete(self, name: str) -> list[str]:
        """Delete the job's objects and wait for its pods to end. List each as "Kind/name"."""
        deleted = []
        for kind in _KINDS:
            if kind in ("Pod", "Event", "Secret"):
                continue
            if kind == "NetworkPolicy":
                # Until then the ports need their guard, and a new job would meet the old pods.
                self._wait_for_no_pods(name)
            try:
                found = self.find(kind, labels(name))
            except RefusedError as error:
                # Who may not list a kind, such as Role, submits jobs that have none.
                if error.status != FORBIDDEN or kind == "Job":
                    raise
                continue
            for one in found:
                listed = one["metadata"].get("annotations", {}).get(SECRETS_ANNOTATION, "")
                for secret in filter(None, listed.split(",")):
                    self._delete("Secret", secret)
                    deleted.append(f"Secret/{secret}")
                self._delete(kind, one["metadata"]["name"])
                deleted.append(f"{kind}/{one['metadata']['name']}")
        if not deleted:
            raise self.no_such_job(name)
        return deleted

    def no_such_job(self, name: str) -> DataprepError:
        return DataprepError(
            f"There is no job {name} in the namespace {self.namespace}. "
            "`dataprep k8s status` lists the jobs, and --namespace looks elsewhere."
        )

    def find(self, kind: str, having: Mapping[str, str], **options: str) -> list[Object]:
        """List the objects of a kind that have all the labels in `having`."""
        selector = ",".join(f"{key}={value}" for key, value in having.items())
        return self._request("list", kind, label_selector=selector, **options)["items"]

    def read(self, kind: str, name: str) -> Object | None:
        try:
            return self._request("read", kind, name=name)
        except RefusedError as error:
            if error.status != NOT_FOUND:
                raise
            return None

    def _create(self, one: Object, **options: str) -> None:
        try:
            self._request("create", one["kind"], body=one, **options)
        except RefusedError as error:
            if error.status == _CONFLICT:
                error.add_note("Choose another --name, or delete that object.")
            elif error.status == FORBIDDEN and one["kind"] in _FOR_SUPERVISION:
                error.add_note("A job with a --service-account needs no Role of its own.")
            raise

    def _delete(self, kind: str, name: str) -> None:
        try:
            # The API's default for a Job leaves its pods running.
            self._request("delete", kind, name=name, propagation_policy="Background")
        except RefusedError as error:
            if error.status != NOT_FOUND:
                raise

    def _wait_for_no_pods(self, name: str) -> None:
        deadline = time.monotonic() + _SECONDS_FOR_PODS_TO_END
        while pods := self.find("Pod", labels(name)):
            if time.monotonic() > deadline:
                raise DataprepError(
                    f"After {_SECONDS_FOR_PODS_TO_END} s, {len(pods)} pods of {name} are still "
                    f"ending, {pods[0]['metadata']['name']} among them. Its NetworkPolicy stays "
                    "until they have: run this command again."
                )
            time.sleep(1)

    def _request(self, verb: str, kind: str, **arguments: Any) -> Object:
        from urllib3.exceptions import HTTPError

        api_name, noun = _KINDS[kind]
        method = getattr(getattr(self._client, api_name)(self._api), f"{verb}_namespaced_{noun}")
        try:
            answer = method(
                namespace=self.namespace, _request_timeout=_REQUEST_SECONDS, **arguments
            )
        except self._client.ApiException as error:
            what = f"Kubernetes refused to {verb} a {kind} in the namespace {self.namespace}"
            message = f"{what}: {_reason(error)}. {_REMEDIES.get(error.status, '')}"
            raise RefusedError(message.rstrip(), error.status) from None
        except HTTPError as error:
            raise DataprepError(
                f"Kubernetes at {self._api.configuration.host} doesn't answer: "
                f"{getattr(error, 'reason', error)}. Check the network, and --context."
            ) from None
        return self._api.sanitize_for_serialization(answer)


def _reason(error: ApiException) -> str:
    try:
        return json.loads(error.body)["message"]
    except (TypeError, ValueError, KeyError):  # A proxy answered, not the API server.
        return str(error.reason)


def _configure(configuration: Configuration, kubeconfig: str | None, context: str | None) -> str:
    """Fill in the address and credentials, and return the namespace that comes with them."""
    from kubernetes import config
    from kubernetes.config import incluster_config, kube_config

    yaml = require("yaml", "k8s")
    path = kubeconfig or os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    chosen = kubeconfig or context or any(map(os.path.exists, path.split(os.pathsep)))
    try:
        if not chosen and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
            token = Path(incluster_config.SERVICE_TOKEN_FILENAME)
            return token.with_name("namespace").read_text().strip()
        config.load_kube_config(path, context, configuration)
        merged = kube_config.KubeConfigMerger(path).config
        used = kube_config.KubeConfigLoader(merged, active_context=context).current_context
    except config.ConfigException as error:
        raise DataprepError(
            f"{path}: no cluster can be reached with this: {error} "
            "Give --kubeconfig or --context, or set KUBECONFIG."
        ) from None
    except yaml.YAMLError as error:
        # The parser's own message quotes the line, which may hold a token.
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise DataprepError(f"{path}: line {line} is not valid YAML. Repair the file.") from None
    return used["context"].get("namespace") or "default"

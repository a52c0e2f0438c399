"""The `--cluster-spec` file, whose `with_pod` and `with_service` fit a job to one cluster."""

from __future__ import annotations

import copy

from dataprep.runtime.userfile import load_user_file, user_error
from jobs.k8s.objects import Object
from readers.errors import DataprepError, require


def apply_cluster_spec(path: str, objects: list[Object]) -> list[Object]:
    """Pass each pod and service through the file's hooks, as a `V1Pod` or a `V1Service`."""
    module = load_user_file(path)
    hooks = getattr(module, "cluster", module)
    if not hasattr(hooks, "with_pod") and not hasattr(hooks, "with_service"):
        raise DataprepError(
            f"{path} has no hook. Define with_pod(pod) or with_service(service), as functions "
            "or as methods of an object named `cluster`."
        )
    objects = copy.deepcopy(objects)
    for one in objects:
        name, spec = one["metadata"]["name"], one.get("spec", {})
        if "template" in spec and hasattr(hooks, "with_pod"):
            spec["template"] = _altered_pod(hooks, name, spec["template"])
        elif one["kind"] == "Service" and hasattr(hooks, "with_service"):
            one.update(_altered_service(hooks, name, one))
    return objects


def _altered_pod(hooks: object, name: str, template: Object) -> Object:
    named = {**template, "metadata": {**template["metadata"], "name": name}}
    pod = _call(hooks, "with_pod", "V1Pod", named)
    del pod["metadata"]["name"]
    if pod["spec"].get("subdomain") != template["spec"].get("subdomain"):
        raise DataprepError(
            f"with_pod changed the subdomain of {name}, by which the pods find each other. "
            "Leave it as it is."
        )
    return {"metadata": pod["metadata"], "spec": pod["spec"]}


def _altered_service(hooks: object, name: str, before: Object) -> Object:
    service = _call(hooks, "with_service", "V1Service", before)
    spec = service["spec"]
    headless = spec.get("clusterIP") == "None" and spec.get("type", "ClusterIP") == "ClusterIP"
    if before["spec"].get("clusterIP") == "None" and not headless:
        raise DataprepError(
            f"with_service changed the type or cluster_ip of {name}, which must stay headless to "
            'give the pods their host names. Skip services whose spec.cluster_ip is "None".'
        )
    return service


def _call(hooks: object, hook: str, model_name: str, before: Object) -> Object:
    client = require("kubernetes.client", "k8s")
    model = getattr(client, model_name)
    metadata = before["metadata"]
    given = model.from_dict({**before, "metadata": {"annotations": {}, **metadata}})
    try:
        returned = getattr(hooks, hook)(given)
    except Exception as error:
        raise user_error(f"{hook} failed on {metadata['name']}", error) from error
    altered = given if returned is None else returned
    if not isinstance(altered, model) or altered.spec is None:
        raise DataprepError(
            f"{hook} must return the {model_name} that it was given, or None; "
            f"for {metadata['name']} it returned a {type(returned).__name__}."
        )
    after = client.ApiClient().sanitize_for_serialization(altered)
    theirs = after.get("metadata", {})
    # Selectors, `status` and `delete` all go by our names and labels.
    after["metadata"] = {
        **{key: value for key, value in theirs.items() if value},
        **metadata,
        "labels": {**theirs.get("labels", {}), **metadata["labels"]},
    }
    return after

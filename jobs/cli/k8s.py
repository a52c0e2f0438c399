"""`dataprep k8s`: training jobs on Kubernetes."""

from __future__ import annotations

import logging
import sys
import time
from typing import TYPE_CHECKING, Any

import click

from jobs.cli.command import Decorator, Result, key_values, reported, stacked

if TYPE_CHECKING:
    from jobs.k8s.objects import Object
    from jobs.k8s.spec import Role

_SECONDS_BETWEEN_LOOKS = 3
_PASS_ON = {"ignore_unknown_options": True}

log = logging.getLogger("dataprep")


def _role_options(role: str, pods: str) -> Decorator:
    # ElasticDL's master is our chief.
    old = "master" if role == "chief" else role
    return stacked(
        click.option(
            f"--{role}-resource-request",
            f"--{old}_resource_request",
            metavar="cpu=1,memory=2Gi",
            help=f"What {pods} is sure to get; also gpu and disk.",
        ),
        click.option(
            f"--{role}-resource-limit",
            f"--{old}_resource_limit",
            metavar="KEY=VALUE,...",
            help=f"The most that {pods} may use.",
        ),
        click.option(
            f"--{role}-priority",
            f"--{old}_pod_priority",
            metavar="CLASS",
            help=f"The PriorityClass of {pods}.",
        ),
    )


_namespace = click.option(
    "--namespace", "-n", metavar="NAME", help="By default, the one that kubectl would use."
)
_connection = stacked(
    click.option("--kubeconfig", metavar="FILE", help="By default $KUBECONFIG or ~/.kube/config."),
    click.option("--context", metavar="NAME", help="The kubeconfig's context to use."),
)
_job_options = stacked(
    click.option("--name", "--job-name", "--job_name", required=True, help="The job's name."),
    click.option("--image", "--image_name", required=True, help="An image with dataprep in it."),
    _namespace,
    click.option(
        "--workers",
        "--num-workers",
        "--num_workers",
        type=click.IntRange(1),
        default=1,
        help="Worker pods.",
    ),
    click.option("--strategy", type=click.Choice(["allreduce", "ps"]), default="allreduce"),
    click.option(
        "--ps",
        "--num-ps-pods",
        "--num_ps_pods",
        type=click.IntRange(1),
        help="Server pods, with --strategy ps.",
    ),
    click.option(
        "--upload-model",
        metavar="FILE",
        help="In place of --model: send this local file, and those it imports, with the job.",
    ),
    _role_options("worker", "each worker"),
    _role_options("ps", "each server"),
    _role_options("chief", "the chief of --strategy ps"),
    click.option("--priority", metavar="CLASS", help="The PriorityClass of the other roles."),
    click.option(
        "--volume",
        "volumes",
        metavar="claim_name=C,mount_path=/P",
        multiple=True,
        help="Mount a claim_name, host_path, secret or config_map. Repeatable.",
    ),
    click.option("--fs-group", type=click.IntRange(0), help="A group to own the volumes' files."),
    click.option(
        "--env",
        metavar="KEY=VALUE",
        multiple=True,
        callback=key_values,
        help="An environment variable. Repeatable.",
    ),
    click.option(
        "--secret",
        "secrets",
        metavar="NAME",
        multiple=True,
        help="A Secret whose keys become environment variables. Repeatable.",
    ),
    click.option("--service-account", metavar="NAME", help="The pods' ServiceAccount."),
    click.option(
        "--image-pull-policy",
        "--image_pull_policy",
        type=click.Choice(["Always", "IfNotPresent", "Never"]),
    ),
    click.option(
        "--image-pull-secret",
        "image_pull_secrets",
        metavar="NAME",
        multiple=True,
        help="A Secret with the login of the image's registry. Repeatable.",
    ),
    click.option(
        "--restart-policy",
        "--restart_policy",
        type=click.Choice(["Never", "OnFailure"]),
        default="Never",
        help="Never, the default, replaces a failed pod; OnFailure restarts it in place.",
    ),
    click.option(
        "--pod-restarts",
        type=click.IntRange(0),
        default=6,
        show_default=True,
        help="How often each pod may fail and start again.",
    ),
    click.option("--tensorboard", is_flag=True, help="Serve --tensorboard-log-dir as a Service."),
    click.option(
        "--cluster-spec",
        "--cluster_spec",
        metavar="FILE",
        help="A Python file whose with_pod and with_service alter each pod and service.",
    ),
    click.argument("train_arguments", nargs=-1, type=click.UNPROCESSED, metavar="TRAIN_OPTIONS..."),
)


@click.group()
def k8s() -> None:
    """Train on Kubernetes."""


@k8s.command(context_settings=_PASS_ON)
@_job_options
@reported
def render(**options: Any) -> Result:
    """Print a job's objects, for kubectl or for review.

    The options of `dataprep train` go to the pods, so their paths are the pods' paths. The output
    includes the job's Secrets.
    """
    from jobs.k8s.yaml_text import to_yaml

    objects = _objects(**options)
    return Result({"apiVersion": "v1", "kind": "List", "items": objects}, to_yaml(objects).rstrip())


@k8s.command(context_settings=_PASS_ON)
@_job_options
@_connection
@reported
def submit(kubeconfig: str | None, context: str | None, **options: Any) -> Result:
    """Start a training job.

    The options of `dataprep train` go to the pods, so their paths are the pods' paths.
    """
    from jobs.k8s.cluster import KubernetesApi

    objects = _objects(**options)
    cluster = KubernetesApi(namespace=options["namespace"], kubeconfig=kubeconfig, context=context)
    name, namespace = options["name"], cluster.namespace
    cluster.submit(name, objects)
    created = [f"{one['kind']}/{one['metadata']['name']}" for one in objects]
    text = f"Submitted {name}. To follow it: dataprep k8s status {name} -n {namespace} --wait"
    return Result({"name": name, "namespace": namespace, "created": created}, text)


@k8s.command()
@click.argument("name", required=False)
@click.option("--wait", is_flag=True, help="Wait for the job's end, and fail if it failed.")
@_namespace
@_connection
@reported
def status(name: str | None, wait: bool, **connection: Any) -> Result:
    """Show a job and its pods, or list the jobs."""
    from jobs.k8s.cluster import KubernetesApi
    from jobs.k8s.spec import check_name
    from jobs.k8s.status import FAILED, SUCCEEDED, describe, job_status, list_jobs

    if name is None:
        if wait:
            raise click.UsageError("--wait needs a job's name.")
        cluster = KubernetesApi(**connection)
        states = list_jobs(cluster)
        text = "\n".join(f"{job}: {state}" for job, state in states.items())
        fields = {"namespace": cluster.namespace, "jobs": states}
        return Result(fields, text or f"No jobs in {cluster.namespace}.")
    check_name(name)
    cluster = KubernetesApi(**connection)
    now, shown = job_status(cluster, name), None
    while wait and now["state"] not in (SUCCEEDED, FAILED):
        if now != shown:
            log.info("%s", describe(shown := now))
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        now = job_status(cluster, name)
    return Result(now, describe(now), failed=wait and now["state"] == FAILED)


@k8s.command()
@click.argument("name")
@_namespace
@_connection
@reported
def delete(name: str, **connection: Any) -> Result:
    """Stop a job and remove its objects. Volumes and your own Secrets stay."""
    from jobs.k8s.cluster import KubernetesApi
    from jobs.k8s.spec import check_name

    check_name(name)
    cluster = KubernetesApi(**connection)
    deleted = cluster.delete(name)
    fields = {"name": name, "namespace": cluster.namespace, "deleted": deleted}
    return Result(fields, f"Deleted {', '.join(deleted)}.")


@k8s.command(hidden=True)
@click.argument("name")
@click.argument("role")
@click.argument("command", nargs=-1, required=True)
@reported
def supervise(name: str, role: str, command: tuple[str, ...]) -> Result:
    """Run COMMAND in a pod, until it ends or the job does."""
    from jobs.k8s.supervise import supervise

    sys.exit(supervise(name, role, command))


def _objects(
    *,
    train_arguments: tuple[str, ...],
    upload_model: str | None,
    volumes: tuple[str, ...],
    tensorboard: bool,
    cluster_spec: str | None,
    **options: Any,
) -> list[Object]:
    from dataprep.runtime.userfile import Bundle
    from jobs.k8s.hooks import apply_cluster_spec
    from jobs.k8s.objects import UPLOAD_FOLDER, job_objects, outlives_pods
    from jobs.k8s.spec import JobSpec, parse_volumes, refuse_credentials
    from readers.io.storage import is_remote

    upload = Bundle.of(upload_model) if upload_model else None
    if upload:
        if any(word.partition("=")[0] == "--model" for word in train_arguments):
            raise click.UsageError("Give --model or --upload-model, not both.")
        train_arguments = ("--model", f"{UPLOAD_FOLDER}/{upload.main}", *train_arguments)
    strategy = ("--strategy", "ps") if options["strategy"] == "ps" else ()
    train = _parse_train(train_arguments)
    refuse_credentials("--reader-option", train["reader_options"])
    logs = train["tensorboard_log_dir"]
    if tensorboard and (not logs or is_remote(logs)):
        raise click.UsageError("--tensorboard needs --tensorboard-log-dir, on a volume, not a URL.")
    roles = _take_roles(options)
    spec = JobSpec(
        roles=roles,
        train_arguments=(*strategy, *train_arguments),
        volumes=parse_volumes(volumes),
        tensorboard_log_dir=logs if tensorboard else None,
        upload=upload,
        open_ports=bool(train["open_ports"]),
        **options,
    )
    objects = job_objects(spec)
    if upload:
        upload.announce("the pods")
    if cluster_spec:
        objects = apply_cluster_spec(cluster_spec, objects)
    for path in filter(None, (train["output"], spec.tensorboard_log_dir)):
        if not is_remote(path) and not outlives_pods(path, objects):
            log.warning("%s is on no writable --volume, so it will be lost with its pod.", path)
    return objects


def _take_roles(options: dict[str, Any]) -> tuple[Role, ...]:
    """Remove the options about roles from `options`, and return the roles."""
    from jobs.k8s.spec import parse_role

    servers, priority = options.pop("ps"), options.pop("priority")
    uses_servers = options.pop("strategy") == "ps"
    roles = []
    for role, count in (("chief", 1), ("ps", servers or 1), ("worker", options.pop("workers"))):
        keys = ("resource_request", "resource_limit", "priority")
        request, limit, own_priority = (options.pop(f"{role}_{key}") for key in keys)
        if uses_servers or role == "worker":
            roles.append(parse_role(role, count, request, limit, own_priority or priority))
        elif servers or request or limit or own_priority:
            raise click.UsageError("Options for servers and the chief need --strategy ps.")
    return tuple(roles)


def _parse_train(arguments: tuple[str, ...]) -> dict[str, Any]:
    """Find a mistake in the options of `dataprep train` now, not once the pods have started."""
    from jobs.cli.train import train

    try:
        context = train.make_context("dataprep train", list(arguments))
    except click.UsageError as error:
        raise click.UsageError(error.format_message()) from None
    for name in ("workers", "ps", "strategy", "engine", "master"):
        if context.get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(
                f"--{name} can't go to the pods, each of which runs one process. "
                "Give --workers, --strategy and --ps before any `--`."
            )
    if not (context.params["model"] or context.params["model_def"]):
        raise click.UsageError("Give --model, a path in the pods, or --upload-model.")
    return context.params

"""The commands against a real API server and Job controller, with pods run as processes."""

import base64
import json
import sys

import pytest

from jobs.k8s.cluster import KubernetesApi
from readers.errors import DataprepError
from readers.io import storage
from tests import commands
from tests.jobs.k8s.control_plane import eventually, free_ports
from tests.jobs.k8s.node import Node, container_status, expand

pytestmark = pytest.mark.system

JOB = ("--name", "demo", "--image", "registry.example/train:1")
TRAIN = ("--model", "/data/model.py", "--data", "/data/in", "--output", "/data/out")
EVERYTHING = (
    *("--strategy", "ps", "--workers", 2, "--ps", 2, "--secret", "keys", "--fs-group", 185),
    *("--volume", "claim_name=data,mount_path=/data", "--worker-resource-request", "gpu=1"),
    *("--image-pull-policy", "Always", "--image-pull-secret", "login", "--env", "EMPTY="),
    *("--tensorboard", "--tensorboard-log-dir", "/data/logs"),
)


def pods_of(namespace, count):
    """Return the pods by host name, once the Job controller has made them."""
    eventually(lambda: len(namespace.all("pods")) == count)
    return {pod["spec"]["hostname"]: pod for pod in namespace.all("pods").values()}


def run_to_the_end(cli, node):
    def ended():
        node.sync()
        status = cli.succeed("status", "demo")
        busy = any(pod["phase"] in ("Pending", "Running") for pod in status["pods"])
        return status if status["state"] in ("Succeeded", "Failed") and not busy else None

    return eventually(ended, 500)


@pytest.mark.parametrize("policy", ["Never", "OnFailure"])
def test_submit_status_and_delete(cli, namespace, policy):
    created = commands.succeed(
        "k8s", "submit", *JOB, *TRAIN, *EVERYTHING, "--restart-policy", policy
    )
    assert created["namespace"] == namespace.name
    cli.succeed("submit", *JOB, *TRAIN, "--name", "other")
    pods = pods_of(namespace, 6)
    roles = ("chief-0", "ps-0", "ps-1", "worker-0", "worker-1")
    assert set(pods) == {*(f"demo-{role}" for role in roles), "other-worker-0"}

    status = cli.succeed("status", "demo")
    assert status["state"] == "Pending"
    assert [f"{pod['role']}-{pod['index']}" for pod in status["pods"]] == list(roles)
    assert cli.succeed("status")["jobs"] == {"demo": "Pending", "other": "Pending"}
    assert "dataprep k8s delete demo" in cli.fail("submit", *JOB, *TRAIN)

    assert sorted(cli.succeed("delete", "demo")["deleted"]) == sorted(created["created"])
    assert namespace.leftovers() == {
        "jobs/other-worker",
        "services/other",
        "secrets/other-key",
        "networkpolicies/other",
        f"pods/{pods['other-worker-0']['metadata']['name']}",
    }
    assert "There is no job demo" in cli.fail("status", "demo")
    assert "There is no job demo" in cli.fail("delete", "demo")


def test_kubernetes_reads_the_rendered_yaml_as_it_was_meant(cli, namespace):
    texts = [
        "1e-3",
        "0o7",
        "y",
        "No",
        "1_000",
        "12:30",
        "~",
        "a: b #c",
        "two\nlines",
        "é\u2028",
        "",
    ]
    env = [word for n, text in enumerate(texts) for word in ("--env", f"V{n}={text}")]
    rendered = cli.run("render", *JOB, *TRAIN, *EVERYTHING, *env).stdout
    items = cli.succeed("render", *JOB, *TRAIN, *EVERYTHING, *env)["items"]
    for document, item in zip(rendered.split("\n---\n"), items, strict=True):
        plural = item["kind"].lower().replace("policy", "policie") + "s"
        path = f"{namespace.path(plural)}?fieldValidation=Strict"
        namespace.plane.call("POST", path, document, "application/yaml")
    job = namespace.all("jobs")["demo-worker"]
    stored = job["spec"]["template"]["spec"]["containers"][0]["env"]
    assert [expand(one.get("value", ""), {}) for one in stored[-len(texts) :]] == texts


def test_status_says_why_a_job_is_stuck_or_failed(cli, namespace):
    cli.succeed("submit", *JOB, *TRAIN, "--name", "urgent", "--priority", "no-such-class")
    eventually(lambda: "no PriorityClass with name" in cli.run("status", "urgent").stdout)

    cli.succeed("submit", *JOB, *TRAIN, "--workers", 2, "--pod-restarts", 0)
    first, second = (pods_of(namespace, 2)[f"demo-worker-{index}"] for index in (0, 1))
    full = {"type": "PodScheduled", "status": "False", "message": "Insufficient memory"}
    namespace.set_pod_status(first, conditions=[full])
    waiting = container_status({"waiting": {"reason": "ImagePullBackOff"}})
    namespace.set_pod_status(second, containerStatuses=waiting)
    problems = [pod["problem"] for pod in cli.succeed("status", "demo")["pods"]]
    assert problems == ["Insufficient memory", "ImagePullBackOff"]

    killed = container_status({"terminated": {"exitCode": 137, "reason": "OOMKilled"}})
    namespace.set_pod_status(second, phase="Failed", containerStatuses=killed)
    done = cli.run("status", "demo", "--wait")
    assert done.exit_code == 1
    assert f"demo in {namespace.name}: Failed" in done.stdout
    assert "Exit status 137, OOMKilled" in done.stdout
    assert first["metadata"]["name"] not in done.stdout


def test_a_preempted_pod_is_replaced_without_using_up_a_restart(cli, namespace):
    cli.succeed("submit", *JOB, *TRAIN, "--pod-restarts", 0)
    (pod,) = pods_of(namespace, 1).values()
    preempted = [{"type": "DisruptionTarget", "status": "True"}]
    namespace.set_pod_status(pod, phase="Failed", conditions=preempted)
    assert list(pods_of(namespace, 2)) == ["demo-worker-0"]
    assert cli.succeed("status", "demo")["state"] == "Pending"


def test_a_refused_job_leaves_nothing_and_harms_nothing(cli, namespace, monkeypatch):
    namespace.create("services", "demo-tensorboard", spec={"ports": [{"port": 80}]})
    assert "already exists" in cli.fail("submit", *JOB, *TRAIN, *EVERYTHING)
    assert "Invalid value" in cli.fail("submit", *JOB, *TRAIN, "--secret", "Not_A_Name")
    assert '"nowhere" not found' in cli.fail("submit", *JOB, *TRAIN, "-n", "nowhere")
    assert namespace.leftovers() == {"services/demo-tensorboard"}

    # Each Job alone fits the quota, so the dry run passes and the third Job is refused.
    quota = {"hard": {"count/jobs.batch": "2"}}
    namespace.create("resourcequotas", "few", spec=quota)
    status = {"status": {**quota, "used": {"count/jobs.batch": "0"}}}
    path = f"{namespace.path('resourcequotas')}/few/status"
    namespace.plane.call("PATCH", path, status, "application/merge-patch+json")
    assert "exceeded quota" in cli.fail("submit", *JOB, *TRAIN, "--strategy", "ps")
    eventually(lambda: namespace.leftovers() == {"services/demo-tensorboard"})


def test_in_a_pod_with_the_documented_rights(cli, namespace, monkeypatch, tmp_path):
    from kubernetes.config import incluster_config

    namespace.create("serviceaccounts", "submitter")
    (tmp_path / "token").write_text(namespace.plane.token(namespace.name, "submitter"))
    (tmp_path / "namespace").write_text(namespace.name)
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(namespace.plane.certificate))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "missing"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(namespace.plane.port))
    assert "Ask the cluster's administrator" in cli.fail("submit", *JOB, *TRAIN)

    groups = ["", "batch", "networking.k8s.io"]
    resources = ["jobs", "services", "networkpolicies", "pods"]
    rule = {"apiGroups": groups, "resources": resources, "verbs": ["create", "list", "delete"]}
    blind = {"apiGroups": [""], "resources": ["secrets"], "verbs": ["create", "delete"]}
    namespace.create("roles", "submitter", rules=[rule, blind])
    subjects = [{"kind": "ServiceAccount", "name": "submitter"}]
    role = {"kind": "Role", "name": "submitter"}
    namespace.create("rolebindings", "submitter", subjects=subjects, roleRef=role)
    before = namespace.leftovers()
    eventually(lambda: cli.run("status").exit_code == 0)
    assert "--service-account" in cli.fail("submit", *JOB, *TRAIN, "--strategy", "ps")
    cli.succeed("submit", *JOB, *TRAIN, "--strategy", "ps", "--service-account", "default")
    pods_of(namespace, 3)
    assert cli.succeed("status", "demo")["namespace"] == namespace.name
    cli.succeed("delete", "demo")
    assert namespace.leftovers() == before

    rule["apiGroups"].append("rbac.authorization.k8s.io")
    rule["resources"] += ["serviceaccounts", "roles", "rolebindings"]
    read_jobs = {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["get"]}
    path, rules = f"{namespace.path('roles')}/submitter", {"rules": [rule, blind, read_jobs]}
    namespace.plane.call("PATCH", path, rules, "application/merge-patch+json")
    eventually(lambda: cli.run("submit", *JOB, *TRAIN, "--strategy", "ps").exit_code == 0, 20)
    assert "RoleBinding/demo" in cli.succeed("delete", "demo")["deleted"]


def test_a_bad_connection_is_explained(plane, tmp_path):
    with pytest.raises(DataprepError, match="set KUBECONFIG"):
        KubernetesApi()
    good = plane.kubeconfig("default")
    with pytest.raises(DataprepError, match="elsewhere"):
        KubernetesApi(kubeconfig=str(good), context="elsewhere")
    bad = tmp_path / "kubeconfig"
    bad.write_text(good.read_text().replace(f":{plane.port}", f":{free_ports(1)[0]}"))
    with pytest.raises(DataprepError, match="doesn't answer"):
        KubernetesApi(kubeconfig=str(bad)).find("Job", {})
    bad.write_text(good.read_text().replace('"token": "', '"token": "expired'))
    with pytest.raises(DataprepError, match="Log in to the cluster again"):
        KubernetesApi(kubeconfig=str(bad)).find("Job", {})
    bad.write_text("users:\n- token: hunter2: x\n")
    with pytest.raises(DataprepError, match="line 2 is not valid YAML") as raised:
        KubernetesApi(kubeconfig=str(bad))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("failing", "last_words"),
    [("chief", "the chief has ended"), ("ps", "the ps pods have run out of restarts")],
)
def test_all_pods_end_when_a_role_fails_for_good(cli, namespace, tmp_path, failing, last_words):
    program = f"import os, time; os.environ['ROLE'] == {failing!r} and exit(3); time.sleep(600)"
    (tmp_path / "spec.py").write_text(
        "def with_pod(pod):\n"
        "    main = pod.spec.containers[0]\n"
        f"    main.command = [*main.command[:6], {sys.executable!r}, '-c', {program!r}]\n"
        "    main.env = [*main.env, {'name': 'ROLE', 'value': main.name}]\n"
    )
    options = ("--strategy", "ps", "--pod-restarts", 0, "--cluster-spec", tmp_path / "spec.py")
    cli.succeed("submit", *JOB, *TRAIN, *options)
    with Node(namespace, tmp_path) as node:
        status = run_to_the_end(cli, node)
    assert status["state"] == "Failed"
    assert any(last_words in node.log(name) for name in node.processes)


MODEL = """
import json
import os

import keras
import tensorflow as tf
from sizes import INPUTS

assert os.environ["FROM_SECRET"] == "opened" and os.environ["PLAIN"] == "$(HOME) $$"

def custom_model():
    return keras.Sequential([keras.Input((INPUTS,)), keras.layers.Dense(1)])

def optimizer():
    return keras.optimizers.SGD(0.3)

def loss(labels, predictions):
    return tf.square(labels - predictions[:, 0])

def dataset_fn(dataset, mode):
    return dataset.map(lambda row: (tf.cast([row["x"]], "float32"), tf.cast(row["y"], "float32")))
"""


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("shape", "in_store"),
    [(("--workers", 2), False), (("--strategy", "ps", "--workers", 1, "--ps", 1), True)],
    ids=["allreduce onto a volume", "ps into a store"],
)
def test_the_pods_commands_train_a_model(cli, namespace, tmp_path, s3, shape, in_store):
    output = f"{s3}/out" if in_store else "/data/out"
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "sizes.py").write_text("INPUTS = 1\n")
    volume = tmp_path / "volume"
    volume.mkdir()
    xs = [(n % 20 - 10) / 10 for n in range(200)]
    (volume / "line.csv").write_text("x,y\n" + "".join(f"{x},{3 * x + 1}\n" for x in xs))
    namespace.create("secrets", "keys", stringData={"FROM_SECRET": "opened"})
    cli.succeed(
        *("submit", *JOB, *shape, "--upload-model", tmp_path / "model.py", "--pod-restarts", 0),
        *("--secret", "keys", "--env", "PLAIN=$(HOME) $$"),
        *("--volume", f"host_path={volume},mount_path=/data"),
        *("--data", "/data/line.csv", "--output", output, "--epochs", 3, "--batch-size", 20),
        *("--", "--json"),
    )
    with Node(namespace, tmp_path) as node:
        status = run_to_the_end(cli, node)
    assert status["state"] == "Succeeded"
    assert {pod["phase"] for pod in status["pods"]} == {"Succeeded"}
    result = json.loads(node.log(status["pods"][0]["name"]).splitlines()[-1])
    # The untrained model's loss is over 1.
    assert result["metrics"]["loss"] < 0.01
    assert storage.is_file(f"{output if in_store else volume / 'out'}/model.keras")
    key = base64.b64decode(namespace.all("secrets")["demo-key"]["data"]["key"]).decode()
    assert not [name for name in node.processes if key in node.log(name)]
    cli.succeed("delete", "demo")
    assert namespace.leftovers() == {"secrets/keys"}

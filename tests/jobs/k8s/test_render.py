import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobs.k8s.objects import job_objects
from jobs.k8s.spec import MAX_NAME_LENGTH, MAX_PODS, JobSpec, Role
from tests.jobs.k8s.node import expand

JOB = ("--name", "demo", "--image", "registry.example/train:1")
TRAIN = ("--model", "/data/model.py", "--data", "/data/in", "--output", "/data/out")
VOLUME = ("--volume", "claim_name=data,mount_path=/data")


@pytest.fixture
def render(cli):
    def objects(*options):
        items = cli.succeed("render", *JOB, *VOLUME, *TRAIN, *options)["items"]
        return {f"{one['kind']}/{one['metadata']['name']}": one for one in items}

    return objects


def pod(job):
    return job["spec"]["template"]["spec"]


def container(job):
    return pod(job)["containers"][0]


def variables(job):
    return {one["name"]: one.get("value") for one in container(job)["env"]}


def test_all_reduce_is_one_indexed_job_whose_pods_know_their_peers(render):
    objects = render("--workers", 2, "--epochs", 3)
    assert list(objects) == [
        "NetworkPolicy/demo",
        "Service/demo",
        "Secret/demo-key",
        "Job/demo-worker",
    ]
    job = objects["Job/demo-worker"]
    assert container(job)["command"] == ["dataprep", "train", *TRAIN, "--epochs", "3"]
    assert json.loads(expand(variables(job)["TF_CONFIG"], {"DATAPREP_POD_INDEX": "1"})) == {
        "cluster": {"worker": ["demo-worker-0.demo:2222", "demo-worker-1.demo:2222"]},
        "task": {"type": "worker", "index": 1},
    }
    assert pod(job)["automountServiceAccountToken"] is False


def test_each_job_has_its_own_key_and_only_its_secret_holds_it(render):
    objects, other = render("--strategy", "ps"), render("--strategy", "ps")
    encoded = objects.pop("Secret/demo-key")["data"]["key"]
    assert encoded != other["Secret/demo-key"]["data"]["key"]
    key = base64.b64decode(encoded).decode()
    assert len(key) == 64
    assert key not in json.dumps(objects) and encoded not in json.dumps(objects)
    source = {"secretKeyRef": {"name": "demo-key", "key": "key"}}
    for role in ("chief", "ps", "worker"):
        env = container(objects[f"Job/demo-{role}"])["env"]
        assert {"name": "DATAPREP_JOB_KEY", "valueFrom": source} in env
    opened = render("--open-ports")
    assert list(opened) == ["NetworkPolicy/demo", "Service/demo", "Job/demo-worker"]
    assert "DATAPREP_JOB_KEY" not in variables(opened["Job/demo-worker"])


def test_each_role_has_its_own_count_resources_and_priority(render):
    objects = render(
        *("--strategy", "ps", "--workers", 3, "--ps", 2, "--priority", "high"),
        *("--worker-priority", "spot", "--worker-resource-request", " cpu = 4, gpu=1,"),
        *("--ps-resource-request", "memory=64Gi,disk=1Gi", "--ps-resource-limit", "memory=80Gi"),
        *("--master_resource_limit", "memory=1Gi"),
    )
    chief, ps, worker = (objects[f"Job/demo-{role}"] for role in ("chief", "ps", "worker"))
    assert [job["spec"]["completions"] for job in (chief, ps, worker)] == [1, 2, 3]
    assert [pod(j)["priorityClassName"] for j in (chief, ps, worker)] == ["high", "high", "spot"]
    assert container(worker)["resources"] == {
        "requests": {"cpu": "4", "memory": "2Gi", "nvidia.com/gpu": "1"},
        "limits": {"nvidia.com/gpu": "1"},
    }
    assert container(ps)["resources"] == {
        "requests": {"cpu": "1", "memory": "64Gi", "ephemeral-storage": "1Gi"},
        "limits": {"memory": "80Gi"},
    }
    assert container(chief)["resources"] == {"requests": {"cpu": "1"}, "limits": {"memory": "1Gi"}}
    # The job goes on without a worker, but not without a server.
    assert "maxFailedIndexes" not in worker["spec"]
    assert ps["spec"]["maxFailedIndexes"] == 0


def test_the_policy_admits_only_the_training_pods_and_leaves_tensorboard_open(render):
    objects = render("--strategy", "ps", "--tensorboard", "--tensorboard-log-dir", "/data/logs")
    policy = objects["NetworkPolicy/demo"]["spec"]
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]
    (roles,) = policy["podSelector"]["matchExpressions"]

    def selected(one):
        labels = one["spec"]["template"]["metadata"]["labels"]
        matches = policy["podSelector"]["matchLabels"].items() <= labels.items()
        return matches and labels[roles["key"]] in roles["values"]

    assert {
        name: selected(one) for name, one in objects.items() if "template" in one.get("spec", ())
    } == {
        "Job/demo-chief": True,
        "Job/demo-ps": True,
        "Job/demo-worker": True,
        "Deployment/demo-tensorboard": False,
    }
    assert policy["podSelector"]["matchLabels"]["app.kubernetes.io/instance"] == "demo"
    assert "--logdir=/data/logs" in container(objects["Deployment/demo-tensorboard"])["command"]


def test_mounts_of_one_claim_share_a_volume(render):
    more = "claim_name=data,mount_path=/raw/,sub_path=raw,read_only=True;secret=key,mount_path=/key"
    job = render("--volume", more)["Job/demo-worker"]
    assert pod(job)["volumes"] == [
        {"name": "volume-0", "persistentVolumeClaim": {"claimName": "data"}},
        {"name": "volume-1", "secret": {"secretName": "key"}},
    ]
    assert container(job)["volumeMounts"] == [
        {"name": "volume-0", "mountPath": "/data"},
        {"name": "volume-0", "mountPath": "/raw", "subPath": "raw", "readOnly": True},
        {"name": "volume-1", "mountPath": "/key"},
    ]


def test_a_service_account_of_the_user_takes_the_place_of_ours(render):
    objects = render("--strategy", "ps", "--service-account", "reads-buckets")
    assert not [name for name in objects if name.startswith(("Role", "ServiceAccount"))]
    assert pod(objects["Job/demo-ps"])["serviceAccountName"] == "reads-buckets"


def test_an_uploaded_model_takes_along_what_it_imports(cli, tmp_path):
    files = {"model.py": "from parts import head\n", "parts/head.py": "LOGIN = 'kaggle.json'\n"}
    (tmp_path / "parts").mkdir()
    for name, text in {**files, "unrelated.py": "", "kaggle.json": "{}"}.items():
        (tmp_path / name).write_text(text)
    upload = ("--upload-model", tmp_path / "model.py")
    done = cli.run("render", "--json", *JOB, *TRAIN[2:], *upload)
    assert "Sending to the pods: model.py, parts/head.py." in done.stderr
    assert "kaggle.json looks like a credential, so it is not sent" in done.stderr
    *_, secret, job = json.loads(done.stdout)["items"]
    assert secret["kind"] == "Secret"
    items, data = pod(job)["volumes"][0]["secret"]["items"], secret["data"]
    assert {one["path"]: base64.b64decode(data[one["key"]]).decode() for one in items} == files
    assert container(job)["command"][2:4] == ["--model", "/etc/dataprep/model/model.py"]

    assert "not both" in cli.fail("render", *JOB, *TRAIN, *upload)
    (tmp_path / "parts/head.py").write_text("#" * 1_000_001)
    assert "a Secret holds" in cli.fail("render", *JOB, *TRAIN[2:], *upload)


@pytest.mark.parametrize(
    ("output", "volume", "warns"),
    [
        ("/data/out", "claim_name=c,mount_path=/data", False),
        ("/database/out", "claim_name=c,mount_path=/data", True),
        ("out", "claim_name=c,mount_path=/data", True),
        ("s3://bucket/out", "claim_name=c,mount_path=/data", False),
        ("/data/out", "claim_name=c,mount_path=/data,read_only=true", True),
    ],
)
def test_an_output_that_would_die_with_its_pod_is_pointed_out(cli, output, volume, warns):
    done = cli.run("render", *JOB, *TRAIN[:4], "--output", output, "--volume", volume)
    assert done.exit_code == 0
    assert ("will be lost with its pod" in done.stderr) == warns


@pytest.mark.parametrize("group", [(), ("--fs-group", 185)])
def test_a_volume_is_given_to_its_group_once(cli, group):
    rendered = cli.run("render", *JOB, *TRAIN, *group).stdout
    assert ("OnRootMismatch" in rendered) == bool(group)


@given(st.text("$()AB ;'\"\\\n"))
def test_the_users_text_reaches_the_pod_unexpanded(text):
    roles = (Role("worker", 1, {}),)
    spec = JobSpec(name="a", image="i", roles=roles, train_arguments=(text,), env={"B": text})
    job = job_objects(spec)[-1]
    assert expand(container(job)["command"][-1], {"A": "expanded"}) == text
    assert expand(variables(job)["B"], {"A": "expanded"}) == text


def test_the_largest_job_fits_in_a_variable_and_in_host_names():
    roles = (Role("worker", MAX_PODS, {}),)
    job = job_objects(
        JobSpec(name="n" * MAX_NAME_LENGTH, image="i", roles=roles, train_arguments=())
    )[-1]
    assert len(variables(job)["TF_CONFIG"]) < 128 * 1024
    assert len(f"{job['metadata']['name']}-{MAX_PODS - 1}") <= 63


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--name My_Job", "lower-case letters"),
        ("--name " + "n" * 51, "up to 50"),
        ("--workers 1001", "at most 1000 pods"),
        ("--ps 2", "need --strategy ps"),
        ("--worker-resource-request memory=4GB", "no quantity"),
        ("--worker-resource-request memory=512m", "0.512 bytes"),
        ("--worker-resource-request memory=4096", "4096 bytes"),
        ("--worker-resource-request ram=4Gi", "'ram' is no resource"),
        ("--worker-resource-request cpu=1,cpu=2", "given twice"),
        ("--worker-resource-request cpu=2 --worker-resource-limit cpu=500m", "over their limit"),
        ("--volume claim_name=a", "absolute mount_path"),
        ("--volume claim=a,mount_path=/a", "'claim' is none of"),
        ("--volume host_path=/a,mount_path=/data/", "Two volumes are mounted at /data"),
        ("--env TF_CONFIG={}", "given its own"),
        ("--env DATAPREP_JOB_KEY=hunter2", "given its own"),
        ("--env AWS_SECRET_ACCESS_KEY=hunter2", "--secret NAME"),
        ("--reader-option access_key=hunter2", "--secret NAME"),
        ("--tensorboard", "needs --tensorboard-log-dir"),
        ("--tensorboard --tensorboard-log-dir s3://bucket/logs", "not a URL"),
        ("--model=", "Give --model"),
        ("--epocs 3", "No such option"),
        ("--epochs many", "--epochs"),
        ("--engine spark", "--engine can't go to the pods"),
        ("-- --workers 2", "--workers can't go to the pods"),
    ],
)
def test_mistakes_are_named_before_anything_runs(cli, options, message):
    error = cli.fail("render", *JOB, *VOLUME, *TRAIN, *options.split())
    assert message in error
    assert "hunter2" not in error


HOOKS = """
from kubernetes import client

class Cluster:
    def with_pod(self, pod):
        pod.metadata.labels = {"team": pod.metadata.name}
        pod.spec.tolerations = [client.V1Toleration(key="pool", toleration_seconds=5)]
        return pod

    def with_service(self, service):
        service.metadata.annotations["team"] = "ranking"
        if service.spec.cluster_ip != "None":
            service.spec.type = "NodePort"

cluster = Cluster()
"""


def test_a_cluster_spec_alters_each_pod_and_service_and_nothing_else(render, tmp_path):
    (tmp_path / "spec.py").write_text(HOOKS)
    options = ("--strategy", "ps", "--tensorboard", "--tensorboard-log-dir", "/data/logs")
    expected = render(*options)
    for one in expected.values():
        if one["kind"] in ("Job", "Deployment"):
            one["spec"]["template"]["metadata"]["labels"]["team"] = one["metadata"]["name"]
            pod(one)["tolerations"] = [{"key": "pool", "tolerationSeconds": 5}]
        elif one["kind"] == "Service":
            one["metadata"]["annotations"] = {"team": "ranking"}
    expected["Service/demo-tensorboard"]["spec"]["type"] = "NodePort"
    altered = render(*options, "--cluster-spec", tmp_path / "spec.py")
    assert altered == expected | {"Secret/demo-key": altered["Secret/demo-key"]}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def with_pods(pod): pass", "has no hook"),
        ("def with_pod(pod):\n    1 / 0", 'spec.py", line 2'),
        ("def with_pod(pod): return pod.spec", "must return the V1Pod"),
        ("def with_pod(pod): pod.spec.subdomain = 'other'", "changed the subdomain"),
        ("def with_service(service): service.spec.type = 'LoadBalancer'", "must stay headless"),
    ],
)
def test_a_faulty_cluster_spec_is_explained(cli, tmp_path, source, message):
    (tmp_path / "spec.py").write_text(source)
    assert message in cli.fail("render", *JOB, *TRAIN, "--cluster-spec", tmp_path / "spec.py")

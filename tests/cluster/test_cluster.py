"""`spark-submit` across hosts that share no disk. Hooks and models are on the driver's alone."""

import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests import commands
from tests.archives import sorted_files, write_tar
from tests.cluster.cluster import Cluster
from tests.cluster.hosts import why_impossible
from tests.readers.io.stores.servers import ROOT, unavailable
from tests.stored import examples_of, shard_records, tree

pytestmark = [pytest.mark.slow, pytest.mark.system, pytest.mark.timeout(900)]

CONVERT, TRAIN = ROOT / "jobs" / "convert.py", ROOT / "jobs" / "train.py"
FILES = sorted_files(400)
# On a host whose disk has the file `stall`, the hook renames that and waits until it is gone.
FILE_HOOK = """
import contextlib, time
from pathlib import Path

def prepare_data(file, name):
    with contextlib.suppress(FileNotFoundError):
        (Path.home() / "stall").rename(Path.home() / "stalled")
    while (Path.home() / "stalled").exists():
        time.sleep(0.1)
    time.sleep(0.01)
    return {"name": name, "data": file.read()}
"""
MNIST_HOOK = """
from pathlib import PurePosixPath
import mnist

def prepare_data(file, name):
    return {**mnist.prepare_data(file, name), "id": int(PurePosixPath(name).stem)}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := why_impossible():
        unavailable(reason)
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.close()


@pytest.fixture(scope="module")
def convert_files(cluster):
    """Submit the conversion of a tar in the bucket. `local` is what the local engine wrote."""
    disk, options = cluster.head.disk, ["--hook", "file_hook.py", "--records-per-file", 30]
    (disk / "file_hook.py").write_text(FILE_HOOK)
    write_tar(disk / "files.tgz", FILES, "w:gz")
    commands.succeed("convert", "files.tgz", "local", *options, cwd=disk)
    stored = [(row["name"][0].decode(), row["data"][0]) for row in examples_of(disk / "local")]
    assert stored == FILES
    url = cluster.upload("files.tgz")
    return lambda out, *spark, **environment: cluster.submit(
        *spark, CONVERT, url, f"s3://bucket/{out}", *options, **environment
    )


def assert_same_shards(cluster, name, local):
    found, expected = cluster.download(name), cluster.head.disk / local
    assert shard_records(found) == shard_records(expected)
    assert tree(found / "data") == tree(expected / "data")
    assert not (found / "_staging").exists() or not tree(found / "_staging")


def kill(cluster, job, name):
    job.wait_for((cluster.hosts[name].disk / "stalled").exists)
    cluster.hosts[name].kill()


def cut_off_and_let_in(cluster, job, name):
    """Let the host come back after Spark has given it up, so that its stalled work goes on."""
    host = cluster.hosts[name]
    job.wait_for((host.disk / "stalled").exists)
    cluster.network.cut_off(host)
    cluster.wait_until_given_up(host)
    cluster.network.let_in(host)
    (host.disk / "stalled").unlink()


def test_a_tar_converts_past_a_killed_host_and_one_that_was_cut_off(cluster, convert_files):
    for name in ("one", "two"):
        (cluster.hosts[name].disk / "stall").touch()
    job = convert_files("files")
    kill(cluster, job, "one")
    cluster.add_worker("one")
    cut_off_and_let_in(cluster, job, "two")
    job.succeed()
    cluster.wait_for_workers()
    assert_same_shards(cluster, "files", "local")


def test_a_dataframe_and_an_odps_table_give_the_local_bytes(cluster):
    hook = "def prepare_data(row):\n    return {**row, 'twice': 2 * row['id']}\n"
    (cluster.head.disk / "row_hook.py").write_text(hook)
    cluster.submit(Path(__file__).with_name("tables_job.py"), PYTHONPATH=str(ROOT)).succeed()
    for name in ("frame", "table"):
        assert_same_shards(cluster, name, name)


def test_mnist_trains_past_a_killed_host_and_one_that_was_cut_off(
    cluster, shared_data, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import keras

    from tests.cluster.counted_mnist import IMAGES, Counter

    disk, epochs = cluster.head.disk, 3
    shutil.copy(ROOT / "examples" / "mnist.py", disk)
    shutil.copy(Path(__file__).with_name("counted_mnist.py"), disk)
    (disk / "mnist_hook.py").write_text(MNIST_HOOK)
    for split in ("train", "test"):
        tar = shared_data / "real" / f"mnist-{split}.tar.gz"
        commands.succeed("convert", tar, split, "--hook", "mnist_hook.py", cwd=disk)
    (cluster.hosts["one"].disk / "stall-at-30").touch()
    job = cluster.submit(
        *(TRAIN, "--model", "counted_mnist.py", "--output", "s3://bucket/run", "--workers", 2),
        *("--data", cluster.upload("train"), "--eval-data", cluster.upload("test")),
        *("--epochs", epochs, "--checkpoint-steps", 20, "--no-saved-model", "--json"),
    )
    job.wait_for((cluster.hosts["one"].disk / "stalled").exists)
    (cluster.hosts["two"].disk / "stall-at-110").touch()
    kill(cluster, job, "one")
    cluster.add_worker("one")
    cut_off_and_let_in(cluster, job, "two")
    result = next(line for line in job.succeed().splitlines() if line.startswith('{"'))
    cluster.wait_for_workers()

    assert json.loads(result)["metrics"]["val_accuracy"] >= 0.95
    model = keras.models.load_model(
        cluster.download("run") / "model.keras", {"Counter": Counter}, compile=False
    )
    with tarfile.open(shared_data / "real" / "mnist-train.tar.gz") as tar:
        ids = {int(Path(member.name).stem) for member in tar if member.isfile()}
    assert len(ids) == 4000
    passes = model.get_layer("counter").passes.numpy().tolist()
    assert passes == [epochs * (number in ids) for number in range(IMAGES)]


def test_a_packed_environment_runs_where_its_python_is_not_installed(cluster, convert_files):
    """As docs/clusters.md packs it, with the newest Python that is supported."""
    if not shutil.which("micromamba"):
        unavailable("micromamba is missing")
    disk = cluster.head.disk
    for name in ("readers", "dataprep", "trainer", "jobs"):
        shutil.copytree(ROOT / name, disk / "source" / name)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, disk / "source")
    pack = f"""
        micromamba create -qy -p ./env --override-channels -c conda-forge python=3.13 pip
        env/bin/pip install -q --no-compile -c {ROOT}/constraints.txt "./source[s3]"
        tar -C env -I "gzip -1" -cf env.tar.gz .
    """
    subprocess.run(["bash", "-ec", pack], cwd=disk, check=True, timeout=600)
    python = {"PYSPARK_PYTHON": "./env/bin/python", "PYSPARK_DRIVER_PYTHON": "env/bin/python"}
    convert_files("packed", "--archives", "env.tar.gz#env", **python).succeed()
    assert_same_shards(cluster, "packed", "local")

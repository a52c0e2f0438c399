import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Clients whose defaults look for outside hosts stay on loopback, in child processes too.
os.environ.update(
    SPARK_LOCAL_IP="127.0.0.1",
    PYSPARK_PYTHON=sys.executable,
    SPARK_CONF_DIR=str(Path(__file__).parent / "spark-conf"),
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test-key",
    AWS_SECRET_ACCESS_KEY="test-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    NO_GCE_CHECK="true",
    TF_CPP_MIN_LOG_LEVEL="2",
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
)

# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# With TensorFlow, PyTorch and Spark imported, a full collection takes most of a second.
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Put the longest files first, so that parallel workers finish together."""
    items.sort(key=lambda item: not item.nodeid.startswith(("tests/cluster/", "tests/trainer/")))


@pytest.fixture(scope="session")
def shared_data():
    """Return the folder of outside data, which isn't part of the project."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside data in ../shared/data is missing")
    return folder


@pytest.fixture(scope="module")
def spark():
    """Yield a local session or, as test_connect.py arranges, one on the server at SPARK_REMOTE."""
    import psutil
    from pyspark.sql import SparkSession

    if "SPARK_REMOTE" not in os.environ:
        with SparkSession.builder.master("local[2]").getOrCreate() as session:
            yield session
        return
    with SparkSession.builder.getOrCreate() as session:
        yield session
        assert not hasattr(session, "sparkContext")
        assert "java" not in [child.name() for child in psutil.Process().children(recursive=True)]


@pytest.fixture(scope="module")
def s3():
    from tests.s3 import s3_bucket

    with s3_bucket() as url:
        yield url

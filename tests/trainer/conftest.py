import pytest

import dataprep
from tests.trainer.runs import EXAMPLES


@pytest.fixture(scope="session")
def mnist(shared_data, tmp_path_factory):
    """A folder with the datasets `train` and `test`, converted by the example's hook."""
    folder = tmp_path_factory.mktemp("mnist")
    for name in ("train", "test"):
        tar = shared_data / "real" / f"mnist-{name}.tar.gz"
        dataprep.convert(tar, folder / name, hook=EXAMPLES / "mnist.py", workers=1)
    return folder

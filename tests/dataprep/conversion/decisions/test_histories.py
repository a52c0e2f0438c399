import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [("0", "8"), ("8", "1", "--workers"), ("122", "1"), ("857", "1")],
    ids=["inline", "workers", "killed with --keep-days 0", "a file shared across a gap"],
)
def test_random_histories_equal_the_model(arguments):
    command = [sys.executable, "-m", "tests.histories", *arguments]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[4], capture_output=True, text=True, timeout=250
    )
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout)
    assert counts["done"] and counts["killed"]

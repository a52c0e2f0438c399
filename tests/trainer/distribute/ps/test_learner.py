import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_checks_that_share_one_cluster():
    checks = Path(__file__).with_name("on_one_cluster.py")
    # TensorFlow's servers can't be stopped, so the process must not wait for them.
    script = "import os, sys, pytest; os._exit(pytest.main(['-q', '--tb=short', sys.argv[1]]))"
    command = [sys.executable, "-u", "-c", script, checks]
    done = subprocess.run(command, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stdout + done.stderr

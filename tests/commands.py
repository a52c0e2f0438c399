"""Runs the installed `dataprep` command as a user would."""

import json
import subprocess


def run(*arguments, timeout=240, **options):
    command = ["dataprep", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def succeed(*arguments, **options):
    """Return the command's JSON result."""
    done = run(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result.pop("duration_seconds") >= 0
    return result


def fail(*arguments, **options):
    """Return the message of a command that must fail without a traceback."""
    done = run(*arguments, **options)
    assert done.returncode != 0, done.stdout
    assert "Traceback" not in done.stderr, done.stderr
    return done.stderr

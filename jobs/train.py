"""`spark-submit jobs/train.py OPTIONS` is `dataprep train --engine spark OPTIONS`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # This folder must not be on the path, where `k8s` or `cli` would hide a user's modules.
    folder = Path(__file__).resolve().parent
    sys.path = [path for path in sys.path if Path(path).resolve() != folder]
    sys.path.append(str(folder.parent))

    from jobs.cli.train import train

    train(["--engine", "spark", *sys.argv[1:]], prog_name="spark-submit train.py")

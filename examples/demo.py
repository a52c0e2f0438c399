"""The whole path in a minute: a tar of images -> RecordIO shards -> a trained model.

The images are the handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI Machine
Learning Repository), so nothing is downloaded. All files go under ./demo-output.
"""

import io
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

FOLDER = Path("demo-output")
MODEL_FILE = Path(__file__).resolve().with_name("mnist.py")


def write_tar(path):
    """Sorted by class, as real tars are."""
    digits = load_digits()
    with tarfile.open(path, "w") as tar:
        for number in np.argsort(digits.target, kind="stable"):
            png = io.BytesIO()
            Image.fromarray((digits.images[number] * 255 / 16).astype(np.uint8)).save(png, "PNG")
            member = tarfile.TarInfo(f"digits/{digits.target[number]}/{number}.png")
            member.size = png.tell()
            tar.addfile(member, io.BytesIO(png.getvalue()))
    print(f"Wrote {len(digits.target):,} images to {path}.")


def dataprep(*arguments):
    """Show a command, run it, and return what it printed."""
    words = list(map(str, arguments))
    print(f"\n$ dataprep {shlex.join(words)}", flush=True)
    command = [sys.executable, "-P", "-m", "jobs", *words]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    print(done.stdout, end="")
    return done.stdout


def main():
    tar, shards, model = FOLDER / "digits.tar", FOLDER / "shards", FOLDER / "model"
    FOLDER.mkdir(exist_ok=True)
    shutil.rmtree(model, ignore_errors=True)  # Otherwise training would resume, already finished.
    write_tar(tar)
    split = ("--split", "train=0.8,test=0.2")
    dataprep("convert", tar, shards, "--hook", MODEL_FILE, *split, "--overwrite")
    source = ("--model", MODEL_FILE, "--data")
    dataprep("train", *source, shards / "train", "--output", model, "--epochs", 5)
    scores = dataprep("evaluate", *source, shards / "test", "--checkpoint", model).split()
    print(f"\nHeld-out accuracy: {float(scores[scores.index('accuracy') + 1]):.1%}")


if __name__ == "__main__":
    main()

"""The conversion job for spark-submit. It takes the options of `dataprep convert`:

    spark-submit --master URL jobs/convert.py SOURCE... OUT --hook FILE

or ElasticDL's command line, which writes flat shards as ElasticDL does:

    spark-submit --master URL jobs/convert.py --training_data_tar_file TAR --output_dir OUT \\
        --model_file FILE [--records_per_file 1024] [--num_workers 2]
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path


def from_elasticdl(arguments: list[str]) -> list[str]:
    """Translate ElasticDL's command line into the arguments of `dataprep convert`."""
    if not any(a.startswith(("--training_data_tar_file", "--output_dir")) for a in arguments):
        return arguments
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--training_data_tar_file", required=True)
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--model_file", required=True)
    parser.add_argument("--records_per_file", default="1024")
    parser.add_argument("--num_workers", default="2")
    theirs, ours = parser.parse_known_args(arguments)
    return [
        *("--flat", "--hook", theirs.model_file, "--workers", theirs.num_workers),
        *("--records-per-file", theirs.records_per_file, *ours),
        *("--", theirs.training_data_tar_file, theirs.output_dir),
    ]


def main() -> None:
    from jobs.cli.convert import convert

    convert(["--engine", "spark", *from_elasticdl(sys.argv[1:])], prog_name="convert.py")


if __name__ == "__main__":
    # Python put jobs/ first on the path; the packages are one folder up.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    main()

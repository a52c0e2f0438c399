"""`python -m jobs` is the `dataprep` command."""

from jobs.cli import main

main(prog_name="dataprep")

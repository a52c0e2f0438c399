"""All that is launched: the `dataprep` commands, the spark-submit scripts, Kubernetes jobs.

This package parses options and shows progress and results. The work is done by the packages
below it, which it imports only when a command runs.
"""

"""Runs functions in worker processes, for conversion and for training, and loads users' files.

An engine (`engines`) decides where a function runs. There, `supervisor` waits for its result and
applies a restart policy, through `processes`, the parent's handle on one `worker`. A worker's
`breadcrumb` tells what it was doing when it died or hung, and its `guard` ends all that it started.
"""

"""Training on parameter servers, with `ParameterServerStrategy` and `ClusterCoordinator`.

The chief runs the ordinary loop and cuts its batches into parts. A worker turns a part into a
gradient and parks it on the servers; it changes nothing, so a part can be done again at any time.
The chief alone has the servers apply gradients, one update after another, so none is lost or
counted twice.

`launch` starts and watches the processes, without TensorFlow; they run `chief` or `nodes`.
`learner` takes the loop's steps, `pacing` decides what makes an update, and `dispatch` hands parts
to the workers. `gradients` has the workers' graphs, `updates` the servers', and `placement` spreads
the variables.
"""

from trainer.distribute.ps.launch import serve_if_asked, train

__all__ = ["serve_if_asked", "train"]

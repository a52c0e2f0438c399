"""A run, as its workers carry it out: the loop, callbacks, evaluation and checkpoints."""

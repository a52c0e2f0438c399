"""A job as its workers carry it out: the loop, callbacks, evaluation, prediction and exports."""

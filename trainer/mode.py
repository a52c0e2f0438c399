"""What a dataset is being prepared for."""

from enum import StrEnum


class Mode(StrEnum):
    """The `mode` that `dataset_fn` gets. Each member equals its lower-case name as a string.

    Example:
        >>> from trainer import Mode
        >>> Mode.TRAINING == "training"
        True
    """

    TRAINING = "training"
    EVALUATION = "evaluation"
    PREDICTION = "prediction"

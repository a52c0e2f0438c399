"""What a dataset is being prepared for."""

from enum import StrEnum


class Mode(StrEnum):
    """The `mode` that `dataset_fn` gets. Each equals its lower-case name as a string."""

    TRAINING = "training"
    EVALUATION = "evaluation"
    PREDICTION = "prediction"

"""ElasticDL's logger and the base class of its processors."""

import logging
from typing import Any

default_logger = logging.getLogger("dataprep.model")


def get_logger(name: str, *_: Any, **__: Any) -> logging.Logger:
    return default_logger.getChild(name)


class BasePredictionOutputsProcessor:
    def process(self, predictions: Any, worker_id: int) -> None:
        raise NotImplementedError("Define process(self, predictions, worker_id).")

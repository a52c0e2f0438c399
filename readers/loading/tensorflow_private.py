"""The one private TensorFlow API that `readers` uses. Of PyTorch it uses none."""

from __future__ import annotations

import pkgutil
from contextlib import AbstractContextManager

from readers.errors import DataprepError

_SILENCE = "tensorflow.python.util.deprecation:silence"


def without_deprecation_warnings() -> AbstractContextManager[None]:
    """Return a context in which TensorFlow logs no deprecation warnings."""
    try:
        return pkgutil.resolve_name(_SILENCE)()
    except (ImportError, AttributeError):
        raise DataprepError(
            f"This TensorFlow has no {_SILENCE.replace(':', '.')}, which dataprep needs. "
            "Install the version in dataprep's constraints.txt, or upgrade dataprep."
        ) from None

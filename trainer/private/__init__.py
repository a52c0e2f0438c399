"""Every use that the trainer makes of TensorFlow's and Keras's private names.

There is one module for each library, and neither imports its library until it is called. Each
name is looked up with `member`, also before it is assigned to, so that a release which renames
one gives an error and not a model that trains differently. tests/trainer/private checks
that the names still mean what we take them to mean.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

from readers.errors import DataprepError


def member(library: str, owner: Any, name: str) -> Any:
    """Return the attribute `name` of `owner`, an object or a module's name, or blame `library`."""
    try:
        return getattr(_import(owner) if isinstance(owner, str) else owner, name)
    except (AttributeError, ImportError):
        place = owner if isinstance(owner, str) else type(owner).__name__
        raise DataprepError(
            f"{library} {_import(library).__version__} has no {place}.{name}, which the trainer "
            f"relies on. Upgrade dataprep, or install the {library} that its constraints.txt names."
        ) from None


_import = functools.cache(importlib.import_module)

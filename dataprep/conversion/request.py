"""What the caller asked for. It stays on the driver; workers get a `Job`."""

from __future__ import annotations

from dataclasses import dataclass

from dataprep.history.recipe import Recipe
from dataprep.hooks.loading import HookSource
from dataprep.options import ConvertOptions
from dataprep.progress import OnProgress
from dataprep.units import public_name
from readers.base import digest


@dataclass(frozen=True)
class Request:
    """One call of `convert`.

    Attributes:
        source_names: The sources as the user named them, with files by their whole paths.
        allow_repeat: Append records even if an earlier append added the same, as `df.write` does.
    """

    source_names: list[str]
    output: str
    options: ConvertOptions
    hook: HookSource | None
    recipe: Recipe
    progress: OnProgress
    allow_repeat: bool = False

    @property
    def scope(self) -> str:
        """A digest of the sources' names."""
        return digest([public_name(name) for name in self.source_names])

"""Any reader as a PyTorch `IterableDataset`, and a `DataLoader` that resumes.

`readers.loading.epochs` decides which records a rank and a worker serve. This package has what
belongs to PyTorch: `cursor` decides where each pass starts and follows it, `passes` keeps the
copies in loader workers on one epoch, and `private` finds what other libraries don't tell.
"""

from readers.errors import require

require("torch", "torch")

from readers.torch.dataset import TaskDataset  # noqa: E402
from readers.torch.loader import TaskLoader  # noqa: E402

__all__ = ["TaskDataset", "TaskLoader"]

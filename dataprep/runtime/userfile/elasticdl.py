"""Lets a file that was written for ElasticDL import its names, and says what to edit in it.

No package of those names is installed. They can be imported only inside `elasticdl_imports`, and
only where the real package is absent. Ours are imported when first asked for, so a hook that wants
`Mode` loads no TensorFlow for it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Iterator
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PAGE = "See docs/migrating.md."
# ElasticDL moved these between its modules, so each is found by its name alone.
_OURS = {
    "trainer.mode": "Mode",
    "trainer.layers": "Embedding",
    "trainer.compat.callbacks": "LearningRateScheduler",
    "trainer.compat.basics": "default_logger get_logger BasePredictionOutputsProcessor",
    "trainer.compat.odps": "ODPSConfig MaxComputeConfig is_odps_configured ODPSWriter",
    "trainer.compat.readers": "AbstractDataReader Metadata RecordIODataReader ODPSDataReader "
    "CSVDataReader TextDataReader create_data_reader",
}
_NAMES = {
    "recordio": {name: f"readers.recordio:{name}" for name in ("Writer", "Index", "Scanner")},
    "elasticdl": {n: f"{home}:{n}" for home, names in _OURS.items() for n in names.split()},
    "elasticdl_preprocessing": {},
}
_SUBMODULE = re.compile(
    "python|common|constants|elasticdl|layers|embedding|callbacks|log_utils?|worker|data|reader"
    r"|odps_io|prediction_outputs_processor|data_reader_factory|\w+_reader"
)
_PREPROCESSING = (
    "an input for each column, and Keras's preprocessing layers (StringLookup, Hashing, "
    "Discretization, Normalization) with Embedding"
)
_REPLACEMENTS = {
    "feature_column": _PREPROCESSING,
    "embedding_column": "trainer.layers.Embedding, after keras.layers.Hashing or StringLookup",
    "concatenated_categorical_column": "keras.ops.concatenate, with an offset added to each ID",
    "ConcatenateWithOffset": "keras.ops.concatenate, with an offset added to each input",
    "Discretization": "keras.layers.Discretization(bin_boundaries)",
    "Hashing": "keras.layers.Hashing(num_bins)",
    "IndexLookup": "keras.layers.StringLookup(vocabulary=...)",
    "LogRound": "keras.ops.round(keras.ops.log(x) / math.log(base))",
    "Normalizer": "keras.layers.Normalization(mean=..., variance=...)",
    "RoundIdentity": 'keras.ops.cast(keras.ops.round(x), "int64")',
    "SparseEmbedding": "trainer.layers.Embedding(output_dim, combiner=...)",
    "ToNumber": "tf.strings.to_number in dataset_fn",
    "ToRagged": "tf.strings.split in dataset_fn",
    "ToSparse": "a ragged or padded tensor from dataset_fn",
    "analyzer_utils": "a `stats` parameter of custom_model",
    "utils": "a `stats` parameter of custom_model",
    "MaxStepsStopping": "--epochs, or a callback that sets model.stop_training",
    "SavedModelExporter": "nothing: `dataprep train` exports a SavedModel",
    "ODPSReader": "readers.open_reader('odps://project/table')",
    "ParallelODPSDataReader": "ODPSDataReader, and parse the rows in dataset_fn",
}
# What the errors of code for Keras 2 say, and the edit that each calls for.
_KERAS_3_EDITS = {
    "(attribute|name) '(DenseFeatures|feature_column)'": (
        f"Keras 3 has no feature columns. Use {_PREPROCESSING}."
    ),
    "KerasTensor cannot be used as input to a TensorFlow function": (
        "Keras 3 takes no `tf` or `keras.backend` functions between layers. Use `keras.ops` there "
        "(keras.ops.sum, square, reshape, sigmoid), or move the line into a layer's `call`."
    ),
    r"not recognized: \{'lr'": "Keras 3's optimizers take `learning_rate`, not `lr`.",
    r"'tensorflow\.python\.keras|type <class 'tensorflow\.python\.keras": (
        "`tensorflow.python.keras` is what is left of Keras 2. Import from `keras`."
    ),
    r"tensorflow\S*' has no attribute 'estimator'": (
        "TensorFlow has removed `tf.estimator`. Write the model with Keras."
    ),
}


@contextlib.contextmanager
def elasticdl_imports() -> Iterator[None]:
    finder = _Finder({package for package in _NAMES if not _is_installed(package)})
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in finder.made:
            sys.modules.pop(name, None)


def keras_3_edit(error: BaseException) -> str | None:
    """Return the edit to make, if `error` is how code for Keras 2 fails on Keras 3."""
    found = (edit for sign, edit in _KERAS_3_EDITS.items() if re.search(sign, str(error)))
    return next((f"{edit} {_PAGE}" for edit in found), None)


def _is_installed(package: str) -> bool:
    """Return True if `package` is real. A folder with no `__init__.py` may hold only data."""
    if package in sys.modules:
        return True
    spec = importlib.util.find_spec(package)
    return spec is not None and (spec.origin is not None or isinstance(spec.loader, _Finder))


class _Finder(MetaPathFinder, Loader):
    def __init__(self, packages: set[str]) -> None:
        self._packages = packages
        self.made: list[str] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_ours = name.partition(".")[0] in self._packages
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        self.made.append(module.__name__)
        vars(module)["__getattr__"] = functools.partial(_member, module.__name__)


def _member(module: str, name: str) -> Any:
    if target := _NAMES[module.partition(".")[0]].get(name):
        return pkgutil.resolve_name(target)
    if name.startswith("_"):
        raise AttributeError(name)
    if _SUBMODULE.fullmatch(name):
        with elasticdl_imports():
            return importlib.import_module(f"{module}.{name}")
    instead = _REPLACEMENTS.get(name)
    if instead is None and re.search("preprocessing|feature_column", module):
        instead = _PREPROCESSING
    advice = f"Use {instead}." if instead else "dataprep runs the job itself: remove its use."
    raise ImportError(f"{module}.{name} is not among the names that dataprep has. {advice} {_PAGE}")

"""The public modules, and the functions, classes and methods that they offer."""

import importlib

PACKAGES = ("readers", "dataprep", "trainer")
MODULES = (
    "dataprep",
    "readers",
    "readers.examples",
    "readers.odps",
    "readers.recordio",
    "readers.tensorflow",
    "readers.testing",
    "readers.tfrecord",
    "readers.torch",
    "trainer",
    "trainer.callbacks",
    "trainer.layers",
    "trainer.orca",
    "trainer.orca.data.pandas",
)


def exported(module_name):
    """Map the name of each function and class in a module's `__all__` to the object."""
    module = importlib.import_module(module_name)
    values = {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}
    return {name: value for name, value in values.items() if callable(value)}

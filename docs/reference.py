"""Builds the API reference: `python docs/reference.py OUTPUT MODULE...`."""

import importlib
import sys
from pathlib import Path

import pdoc

output, *names = sys.argv[1:]
for module in map(importlib.import_module, names):
    # pdoc reads a module's namespace, which lacks the names that are imported on first use.
    vars(module).update({name: getattr(module, name) for name in module.__all__})
pdoc.render.configure(docformat="google", show_source=False)
pdoc.pdoc(*names, output_directory=Path(output))

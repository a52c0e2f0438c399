"""The shape of the source: no import circles, and no package with many loose files."""

import collections
import graphlib
from pathlib import Path

import grimp

ROOT = Path(__file__).parent.parent
PACKAGES = ("readers", "dataprep", "trainer", "jobs")


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and those for type checkers, count too."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("readers.errors") < order.index("jobs.cli.convert")


def test_no_package_has_more_than_about_a_dozen_loose_files():
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("[!_]*.py")]
    counts = collections.Counter(str(file.parent.relative_to(ROOT)) for file in files)
    assert {folder: count for folder, count in counts.items() if count > 14} == {}

"""The source has no import circles."""

import graphlib

import grimp

PACKAGES = ("readers", "dataprep", "trainer", "jobs")


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and those for type checkers, count too."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("readers.errors") < order.index("jobs.cli.convert")

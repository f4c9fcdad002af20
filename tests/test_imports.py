"""No module imports another that imports it back, however far round, and be it only for a type."""

import graphlib

import grimp

PACKAGES = ("tensord_shm", "tensord", "tensord_native", "tensord_drivers", "tensord_daemon")


def test_there_is_no_circle_of_imports():
    graph = grimp.build_graph(*PACKAGES, exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    assert "tensord._executor" in imports["tensord"]
    graphlib.TopologicalSorter(imports).prepare()  # Its CycleError lists the modules of a circle.

import graphlib

import grimp


def test_no_modules_import_each_other_in_a_cycle():
    """A folder is a subject, so two folders may each use the other. Two files may not."""
    graph = grimp.build_graph("rollcast", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) - {"rollcast"} for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100

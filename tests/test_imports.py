"""What import-linter's contracts cannot say: no module imports itself by way of others, not even for its types."""

import graphlib

import grimp


def test_no_import_goes_round_in_a_circle():
    graph = grimp.build_graph("bert_recipes", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = [*graphlib.TopologicalSorter(imports).static_order()]  # It raises with the circle's modules.
    assert order.index("bert_recipes.training.resolve") < order.index("bert_recipes.training.run")

"""Random graphs that match or nearly match each fusion's pattern, checked against the accuracy contract.

A motif is a function that adds a few nodes to a `GraphBuilder`. `python -m random_graphs`, in tests/, runs many seeds.
"""

import copy
import importlib.metadata
import math
from dataclasses import dataclass, replace

import onnx

from random_graphs import arithmetic, control, fast_paths, images, matmuls, movement, pyramids, quantized, transformers
from random_graphs.builder import GraphBuilder

FAMILIES = {
    module.__name__.rpartition(".")[2]: module.MOTIFS
    for module in (arithmetic, movement, matmuls, transformers, images, pyramids, quantized, control, fast_paths)
}
TRAILING_MOTIFS = [*arithmetic.MOTIFS, arithmetic.add_post_op, arithmetic.add_post_op, *movement.MOTIFS]
# Fast-path motifs create their own inputs and are the slowest, so other families do not include them.
SHARED_MOTIFS = [motif for motifs in FAMILIES.values() if motifs is not fast_paths.MOTIFS for motif in motifs]

_ENTRIES = importlib.metadata.entry_points(group="opweld.plugins")
PLUGINS = sorted(_ENTRIES.names - {"reference", "standard-ops"})
_HOOKS = [
    getattr(_ENTRIES[name].load(), hook, list) for name in PLUGINS for hook in ("opweld_passes", "opweld_kernels")
]
PASSES_AND_KERNELS = sorted({part.name for hook in _HOOKS for part in hook()} - set(PLUGINS))


@dataclass
class Sample:
    model: onnx.ModelProto
    requests: list
    float: str
    types: dict  # of each node's results
    disabled: list
    threads: int

    def iter_subgraphs(self):
        """Yields, for each node, the sample pruned to the ancestors of that node's first output."""
        graph = self.model.graph
        for last in (node for node in graph.node if node.output[0] in self.types):
            required, nodes = {last.output[0]}, []
            for node in reversed(graph.node):
                if required.intersection(node.output):
                    nodes.insert(0, node)
                    bodies = (inner for attr in node.attribute for inner in attr.g.add_node)
                    required.update(name for each in (node, *bodies) for name in each.add_input)
            inputs, constants = ([x for x in items if x.name in required] for items in (graph.input, graph.initializer))
            model = copy.deepcopy(self.model)
            model.graph.CopyFrom(onnx.helper.make_graph(nodes, "g", inputs, [self.types[last.output[0]]], constants))
            requests = [{item.name: feeds[item.name] for item in inputs} for feeds in self.requests]
            yield replace(self, model=model, requests=requests)

    def __repr__(self):
        """The text format of `opweld.testing`: large constants are inputs whose names start with a capital."""
        graph = self.model.graph
        small = [item for item in graph.initializer if math.prod(item.dims) <= 8]
        arrays = [(item, onnx.numpy_helper.to_array(item)) for item in small]
        inline = [onnx.helper.make_tensor(item.name, item.data_type, item.dims, x.ravel()) for item, x in arrays]
        large = [
            onnx.helper.make_tensor_value_info(item.name, item.data_type, item.dims)
            for item in graph.initializer
            if item not in small
        ]
        text = onnx.printer.to_text(
            onnx.helper.make_graph(graph.node, "g", [*graph.input, *large], graph.output, inline)
        )
        shapes = [{name: x.shape for name, x in feeds.items()} for feeds in self.requests]
        return f"opset {self.model.opset_import[0].version}, without {self.disabled}, on {shapes}\n{text}"


def generate_sample(seed):
    """`seed` selects the family, round-robin. The graph has one of its motifs, with others before and after it."""
    g, motifs = GraphBuilder(seed), list(FAMILIES.values())[seed % len(FAMILIES)]
    is_fast_path = motifs is fast_paths.MOTIFS
    g.adversarial_percent = g.choose([90, 50] if is_fast_path else [0, 0, 50, 90])
    if not is_fast_path and g.draw_bool(20):
        g.choose(SHARED_MOTIFS)(g)
    g.choose(motifs)(g)
    for _ in range(g.choose([0, 0, 1] if is_fast_path else [0, 1, 1, 2, 3])):
        g.choose(
            TRAILING_MOTIFS if is_fast_path else g.choose([TRAILING_MOTIFS, TRAILING_MOTIFS, motifs, SHARED_MOTIFS])
        )(g)
    g.insert_non_finite()
    threads, disabled = g.choose([1, 2]), []
    if g.draw_bool(40):
        names, percent = (PLUGINS, 25) if g.draw_bool(60) else (PASSES_AND_KERNELS, 15)
        disabled = [name for name in names if g.draw_bool(percent)]
    return Sample(
        g.build_model(), g.requests, g.float, {x.name: x.make_value_info() for x in g.tensors}, disabled, threads
    )

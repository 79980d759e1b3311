from opweld import Array
from opweld_trees.attributes import Nodes, Weights
from opweld_trees.scoring import Scoring

def find_node_indices(trees: Array, ids: Array, query_trees: Array, query_ids: Array, /) -> Array: ...
def make_kernel(
    nodes: Nodes, weights: Weights, scoring: Scoring, has_f64_input: bool, has_f64_scores: bool, /
) -> object: ...

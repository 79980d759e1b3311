"""A short run of each family of random graphs, and injected faults that the checker must detect."""

from collections import Counter

import pytest
from random_graphs import FAMILIES, PLUGINS, checker, generate_sample

GRAPHS_PER_FAMILY = 60


def get_seeds(family):
    return range(list(FAMILIES).index(family), GRAPHS_PER_FAMILY * len(FAMILIES), len(FAMILIES))


def test_all_families_meet_accuracy_contract():
    statistics = Counter()
    for seed in range(GRAPHS_PER_FAMILY * len(FAMILIES)):
        try:
            checker.check_sample(generate_sample(seed), statistics)
        except Exception as error:
            error.add_note(f"`python -m random_graphs 1 {seed}`, run in tests/, shows the graph")
            raise
    assert statistics["graphs compared"] > 0.9 * GRAPHS_PER_FAMILY * len(FAMILIES)
    assert not checker.has_too_many_exemptions(statistics), statistics


FAULTY_PLUGIN = """
@kernel({op!r}, dtypes=["float32"], priority=999)
def faulty(node): return {function}
@hookimpl
def opweld_kernels(): return [faulty]
"""


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("MatMul", "lambda x, w: x @ w + np.float32(1e-6) * abs(x).max(-1, keepdims=True) * abs(w).max()"),
        ("MatMul", "lambda x, w: x @ w * np.float32(1.0001)"),
        ("Div", "lambda x, y: x * (1 / y)"),
    ],
    ids=["error scales with row maximum", "twice the allowed error", "division by reciprocal"],
)
def test_checker_detects_injected_fault(install_plugin, op, function):
    install_plugin("faulty", FAULTY_PLUGIN.format(op=op, function=function))
    with pytest.raises(checker.WrongOutputError, match="faulty"):
        for seed in get_seeds("fast_paths"):
            sample = generate_sample(seed)
            sample.disabled = PLUGINS  # otherwise a fusion replaces the node
            checker.check_sample(sample, Counter())

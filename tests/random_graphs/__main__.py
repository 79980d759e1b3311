"""`python -m random_graphs COUNT [FIRST_SEED]` checks one graph per seed, and continues after a failure.

A failure is printed with the first subgraph that reproduces it. Pass and kernel coverage is printed last.
"""

import sys
import time
import traceback
from collections import Counter

from random_graphs import checker, generate_sample


def find_failure(sample, statistics):
    try:
        checker.check_sample(sample, statistics)
    except Exception as error:
        return "".join(traceback.format_exception_only(error)).strip()
    return ""


def main(count, first_seed=0):
    statistics = Counter()
    for seed in range(first_seed, first_seed + count):
        sample = generate_sample(seed)
        if failure := find_failure(sample, statistics):
            statistics["failures"] += 1
            failures = ((subgraph, find_failure(subgraph, Counter())) for subgraph in sample.iter_subgraphs())
            sample, failure = next((pair for pair in failures if pair[1]), (sample, failure))
            print(f"seed {seed}: {failure}\n{sample}\n", flush=True)
    print(*(f"{n:7} {name}" for name, n in sorted(statistics.items())), sep="\n")
    print(f"{statistics['failures']} failures in {count} graphs, in {time.process_time():.0f} s of CPU time")
    if checker.has_too_many_exemptions(statistics):
        sys.exit(f"over {checker.MAX_EXEMPT_FRACTION:.0%} of the outputs are exempt")
    return bool(statistics["failures"])


sys.exit(main(*map(int, sys.argv[1:])))

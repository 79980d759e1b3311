"""Rewriting a graph: patterns, rules, passes, the pass context, and post-ops."""

"""Plugins: their hooks, how they are found and chosen, pass sets, and the kernel registry."""

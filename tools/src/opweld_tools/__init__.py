"""The tools around opweld: commands, verification, profiles, the HTML page, inputs, the hub and routing."""

DEFAULT_TOP_K = 5  # here, because `--help` shows it and must not import NumPy

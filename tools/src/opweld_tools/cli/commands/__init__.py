"""Each module defines the subcommand of the same name, in its function `command`.

All are imported for `--help`, so they import opweld, NumPy and rich only inside functions.
"""

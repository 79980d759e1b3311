"""The public name of `opweld.ir.dims`, so that `from opweld.dims import ...` works as with os.path."""

import sys

from opweld.ir import dims

sys.modules[__name__] = dims

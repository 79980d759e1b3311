"""The public name of `opweld.rewrite.post_ops`, so that `from opweld.post_ops import ...` works as with os.path."""

import sys

from opweld.rewrite import post_ops

sys.modules[__name__] = post_ops

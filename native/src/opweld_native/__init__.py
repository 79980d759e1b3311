"""opweld's executor and native kernels."""

import functools
from typing import TYPE_CHECKING

from opweld import lazy_exports
from opweld_native import _native  # noqa: F401 - loads oneDNN, which a plugin's extension module may link with

if TYPE_CHECKING:
    from opweld_native._api import *  # noqa: F403
else:
    __getattr__ = functools.partial(lazy_exports.load_export, __name__)
    __dir__ = functools.partial(lazy_exports.list_exports, __name__)

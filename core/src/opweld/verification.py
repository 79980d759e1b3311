"""`opweld.verification.Verifier`, which is in the package opweld-tools."""

from typing import Any

from opweld.errors import import_tools

_module = import_tools("verification", __name__)


def __getattr__(name: str) -> Any:
    return getattr(_module, name)

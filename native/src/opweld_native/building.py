"""What a plugin's build needs in order to compile a kernel."""

from pathlib import Path

from opweld import OpweldError
from opweld_native import _native

_INSTALLED = Path(_native.__file__).parent


def get_include() -> str:
    """The directory with `opweld_kernel.h`, `opweld_onednn.hpp` and the headers of the oneDNN that opweld runs on."""
    return str(_INSTALLED / "include")


def get_onednn_library() -> str:
    """The file to link a oneDNN kernel with. Importing `opweld_native` loads it, so the kernel needs no run path."""
    library = _INSTALLED / "libdnnl-opweld.so"
    if not library.exists():
        raise OpweldError("this opweld-native was built without a oneDNN of its own")
    return str(library)

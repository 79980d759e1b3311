"""Python runs this as each process of the program starts. It waits for the program to import onnxruntime."""

import atexit
import contextlib
import importlib
import importlib.machinery
import os
import sys
from typing import Any

TRIAL_VARIABLE = "OPWELD_TRIAL"  # as in statistics.py, which this interpreter may not have


class _OnnxRuntimeImportHook:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "onnxruntime" else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_start_trial(module: Any) -> None:
                execute(module)
                _start_trial()

            spec.loader.exec_module = execute_and_start_trial
        return spec


def _start_trial() -> None:
    try:
        importlib.import_module("opweld_tools.trial.shadowing").start_trial()
    except Exception as error:  # the program must run as it would without the trial
        with contextlib.suppress(OSError), open(os.path.join(_directory, f"{os.getpid()}.error"), "wb") as file:
            file.write(os.fsencode(f"opweld cannot start in {sys.executable}: {error!r}"))


def _record_c_api_libraries() -> None:
    """The Python package links ONNX Runtime statically, so a mapped libonnxruntime belongs to another library."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        paths = {line.split(maxsplit=5)[-1] for line in maps}
        if paths := {path for path in paths if b"/libonnxruntime." in path or b"/libonnxruntime-" in path}:
            with open(os.path.join(_directory, f"{os.getpid()}.c-api"), "wb") as file:
                file.writelines(paths)


if _directory := os.environ.get(TRIAL_VARIABLE, ""):
    sys.meta_path.insert(0, _OnnxRuntimeImportHook())
    atexit.register(_record_c_api_libraries)

# Import the sitecustomize module that this one shadows.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if importlib.machinery.PathFinder.find_spec("sitecustomize"):
    del sys.modules["sitecustomize"]
    importlib.import_module("sitecustomize")

"""Formats and saves the outputs of a run."""

import json
import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opweld import OptionError
from opweld.tooling import open_atomically

PREVIEW_COUNT = 4


def format_summary(name: str, value: Any) -> list[str]:
    """Returns the table row of an output: name, type, shape and first values."""
    if not isinstance(value, np.ndarray):
        return [name, "none", "", ""] if value is None else [name, type(value).__name__, f"[{len(value)}]", ""]
    preview = [f"{item:.5g}" if isinstance(item, float) else repr(item) for item in value.flat[:PREVIEW_COUNT].tolist()]
    return [name, str(value.dtype), str(list(value.shape)), " ".join(preview + ["..."] * (value.size > PREVIEW_COUNT))]


def to_json(outputs: Mapping[str, Any]) -> str:
    return json.dumps(_to_json_value(outputs), allow_nan=False)


def _to_json_value(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that `--input` reads as those."""
    if isinstance(value, np.ndarray | np.generic):
        is_finite = value.dtype.kind in "fiub" and np.isfinite(np.asarray(value)).all()
        return value.tolist() if is_finite else _to_json_value(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_json_value(item) for item in value]
    if isinstance(value, complex):
        return _to_json_value([value.real, value.imag])
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def check_path(path: Path, names: Sequence[str]) -> None:
    if path.suffix.lower() not in (".npz", ".npy", ".json"):
        raise OptionError(f"unsupported --output file {str(path)!r}; expected a .npz, .npy or .json file")
    if path.suffix.lower() == ".npy" and len(names) != 1:
        raise OptionError(f"a .npy file holds one array, and the model has the outputs {list(names)}; use .npz")


def save_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    with open_atomically(path) as file:
        if path.suffix.lower() == ".json":
            file.write(to_json(outputs).encode())
        elif path.suffix.lower() == ".npy":
            np.save(file, _to_storable_array(*next(iter(outputs.items()))))
        else:
            with zipfile.ZipFile(file, "w") as archive:  # np.savez would take an output named "file" as its parameter
                for name, value in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, _to_storable_array(name, value))


def _to_storable_array(name: str, value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        raise OptionError(f"the output {name!r} is a {type(value).__name__}; expected a tensor, or save it as .json")
    if value.dtype.kind == "O":
        return value.astype(str)
    return value if value.dtype.isbuiltin == 1 else value.astype(np.float32)  # the .npy format has no bfloat16

"""Applies a command to several models, any of which may fail."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from opweld_tools.cli.flags import InputFlags
from opweld_tools.cli.terminal import escape_text, show_progress

Models = Annotated[
    list[str], typer.Argument(metavar="MODEL...", help="ONNX files, directories of them, or hf://OWNER/REPO/FILE.")
]


def map_models[Result](
    arguments: Sequence[str], input_flags: InputFlags, measure: Callable[[str, dict[str, Any]], Result]
) -> tuple[dict[str, Result], dict[str, str]]:
    """Calls `measure(model, feeds)` for each model. Returns the results and the error messages, by model."""
    from opweld import OpweldError

    results, errors = {}, {}
    models = list(dict.fromkeys(model for argument in arguments for model in _list_models(argument)))
    with show_progress("Loading") as set_label:
        for index, model in enumerate(models, 1):
            set_label(f"Measuring {escape_text(model)} ({index} of {len(models)})")
            try:
                if Path(model).is_dir():
                    raise OpweldError("expected .onnx files in this directory; found none")
                feeds = input_flags.load_feeds(model)
                with input_flags.annotate_run_errors(feeds):
                    results[model] = measure(model, feeds)
            except (OpweldError, OSError, MemoryError) as error:
                errors[model] = str(error) or repr(error)
    for model, message in errors.items():
        print(escape_text(f"opweld: skipped {model}: {message}"), file=sys.stderr)
    return results, errors


def _list_models(argument: str) -> list[str]:
    """Returns the .onnx files under a directory, or else `argument` itself."""
    paths = Path(argument).rglob("*.onnx", case_sensitive=False)
    return sorted(str(path) for path in paths if not path.is_dir()) or [argument]

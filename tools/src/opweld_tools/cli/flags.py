"""Arguments and options that several commands share."""

import contextlib
import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from opweld import SessionOptions

Model = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://OWNER/REPO/FILE.")]
TopK = Annotated[int, typer.Option(min=1, metavar="K", help="Compare the K largest elements of each row.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class SessionFlags:
    pass_set: Annotated[str, typer.Option(metavar="NAME", help="A set, such as onednn or none, or a TOML file.")] = (
        "default"
    )
    disable: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave out a pass, kernel or plugin. Repeatable.")
    ] = None
    threads: Annotated[int, typer.Option(metavar="N", help="0 is every core that this process may use.")] = 0
    skip_padding: Annotated[bool, typer.Option("--skip-padding", help="Do not compute masked positions.")] = False
    precision: Annotated[str, typer.Option(metavar="NAME", help="f32, or a precision that a plugin provides.")] = "f32"
    debug: Annotated[bool, typer.Option("--debug", help="Log passes and kernels, and show tracebacks.")] = False

    def __post_init__(self) -> None:
        if self.debug:
            logging.basicConfig(format="%(name)s: %(message)s")
            logging.getLogger("opweld").setLevel(logging.DEBUG)

    def format_arguments(self) -> list[str]:
        """Returns the command-line arguments that select these values."""
        arguments = []
        for item in dataclasses.fields(self):
            value, flag = getattr(self, item.name), f"--{item.name.replace('_', '-')}"
            if value and value != item.default:
                arguments += [flag] if value is True else [flag, ",".join(value) if type(value) is list else str(value)]
        return arguments

    def create_options(self) -> SessionOptions:
        from opweld import SessionOptions

        return SessionOptions(
            intra_op_num_threads=self.threads,
            pass_set=self.pass_set,
            disabled_passes=split_commas(self.disable or []),
            skip_padding=self.skip_padding,
            precision=self.precision,
        )


@dataclass(frozen=True)
class InputFlags:
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            "-i",
            metavar="[NAME=]FILE",
            help="A .npy, .npz, .json, .jsonl, .csv or .pb file, or a test_data_set directory. Repeatable.",
        ),
    ] = None
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]SIZES",
            help="Generate inputs: input_ids=1x128 for one, 1x128 for all, batch=8 for a named dimension. Repeatable.",
        ),
    ] = None
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Seed of the generated inputs.")] = 0

    def load_feeds(self, model: str) -> dict[str, Any]:
        """Reads the `--input` files, or generates inputs if there are none."""
        from opweld_tools.feeds import create_feeds

        return create_feeds(model, self.inputs or [], self.shape or [], self.seed)

    @contextlib.contextmanager
    def annotate_run_errors(self, feeds: dict[str, Any]) -> Iterator[None]:
        """Adds the input shapes to a RunError if the inputs were generated."""
        from opweld import RunError

        try:
            yield
        except RunError as error:
            if self.inputs:
                raise
            shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in feeds.items() if value is not None)
            raise RunError(
                f"{error}. The inputs were made up ({shapes}); give others with --shape or --input"
            ) from error


def split_commas(items: Sequence[str]) -> list[str]:
    return [name.strip() for item in items for name in item.split(",") if name.strip()]


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of options, such as `SessionFlags`, as one parameter."""
    parameters = inspect.signature(command, eval_str=True).parameters.values()
    groups: dict[str, Any]
    groups = {item.name: item.annotation for item in parameters if dataclasses.is_dataclass(item.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat_parameters = [item for item in parameters if item.name not in groups]
    flat_parameters += [item for group in members.values() for item in group.values()]

    @functools.wraps(command)
    def call_command(**arguments: Any) -> None:
        instances = {
            name: group(**{key: arguments.pop(key) for key in members[name]}) for name, group in groups.items()
        }
        command(**arguments, **instances)

    keywords = [item.replace(kind=item.KEYWORD_ONLY) for item in flat_parameters]
    call_command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    call_command.__annotations__ = {item.name: item.annotation for item in flat_parameters}
    return call_command

"""The `opweld` command. It is outside the `opweld` package so that `--help` need not import NumPy and ONNX."""

import importlib
import logging
import pkgutil
import sys

import typer

from opweld_tools.cli import commands


def make_app() -> typer.Typer:
    app = typer.Typer(
        help="Run, measure, explain and optimize ONNX models on the CPU.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,  # help drawn by rich takes twice as long to appear
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_declare_global_options)
    for module in pkgutil.iter_modules(commands.__path__):
        command_module = importlib.import_module(f"{commands.__name__}.{module.name}")
        name = module.name.rstrip("_").replace("_", "-")
        app.command(name, context_settings=getattr(command_module, "CONTEXT_SETTINGS", None))(command_module.command)
    return app


def main() -> None:
    try:
        make_app()(prog_name="opweld")
    except Exception as error:
        from opweld import OpweldError

        if not isinstance(error, OpweldError | OSError) or logging.getLogger("opweld").level == logging.DEBUG:
            raise
        sys.exit(f"opweld: error: {error}")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        import importlib.metadata

        print("opweld", importlib.metadata.version("opweld-core"))
        raise typer.Exit


def _declare_global_options(
    _version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Show the version."),
) -> None: ...

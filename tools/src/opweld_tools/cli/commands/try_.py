"""`opweld try`."""

import contextlib
import os
import shlex
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from opweld_tools import DEFAULT_TOP_K
from opweld_tools.cli.flags import SessionFlags, TopK, with_flags
from opweld_tools.cli.terminal import escape_text, print_table

CONTEXT_SETTINGS = {"allow_interspersed_args": False}  # the options after the program's name are the program's
NOT_FOUND, NOT_EXECUTABLE = 127, 126  # as in a shell


@with_flags
def command(
    program: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: python app.py")],
    session_flags: SessionFlags,
    switch: Annotated[bool, typer.Option("--switch", help="Run the program on opweld instead.")] = False,
    save_request: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the request with the largest difference, as .npz.")
    ] = None,
    top_k: TopK = DEFAULT_TOP_K,
) -> None:
    """Run a program that uses ONNX Runtime, unchanged, and show what opweld would gain."""
    from opweld.tooling import check_options
    from opweld_tools.trial import launch, statistics

    if save_request and switch:
        raise typer.BadParameter("expected either --save-request or --switch, which compares no outputs; got both")
    if save_request and (save_request.suffix != ".npz" or not save_request.parent.is_dir()):
        raise typer.BadParameter(f"--save-request must be a .npz file in an existing directory; got '{save_request}'")
    options = session_flags.create_options().create_snapshot()
    check_options(options)  # reports an unknown name before the program starts
    with tempfile.TemporaryDirectory(prefix="opweld-try-", ignore_cleanup_errors=True) as name:
        directory = Path(name)
        statistics.Settings(options, switch, save_request is not None, top_k).save_to(directory)
        try:
            status = launch.run_program(program, directory)
        except OSError as error:
            print(f"opweld: error: cannot start {program[0]!r}: {error.strerror}", file=sys.stderr)
            sys.exit(NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE)
        with contextlib.redirect_stdout(sys.stderr):  # stdout belongs to the program
            _print_report(directory, top_k)
            if save_request:
                _save_request(directory, save_request, session_flags)
    if status < 0:  # terminate with the program's signal
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _print_report(directory: Path, top_k: int) -> None:
    from opweld_tools.accuracy import format_headings
    from opweld_tools.trial import summary
    from opweld_tools.trial.statistics import read_c_api_libraries, read_startup_errors, read_statistics

    loaded_models, startup_errors = read_statistics(directory), read_startup_errors(directory)
    all_statistics = [item for item in loaded_models if item.request_count]
    print()
    if all_statistics:
        print_table(summary.HEADINGS, map(summary.format_row, all_statistics))
    elif loaded_models:
        print(f"The program loaded {len(loaded_models)} model(s), and ran no request.")
    elif not startup_errors:
        print(
            "opweld saw no session of ONNX Runtime. It sees those of Python programs that honor PYTHONPATH, "
            "and none that use the C API."
        )
    if rows := [row for item in all_statistics for row in summary.format_accuracy_rows(item)]:
        print()
        print_table(["model", "output", *format_headings(top_k)], rows, 2)
    for model_statistics in all_statistics:
        if lines := summary.format_advice(model_statistics):
            print(f"\n{escape_text(summary.format_model_name(model_statistics))}", *map(escape_text, lines), sep="\n  ")
    for message in startup_errors:
        print(escape_text(message))
    for library in read_c_api_libraries(directory):
        print(escape_text(f"The program loaded {library}, ONNX Runtime's C API. opweld cannot reach its sessions."))


def _save_request(directory: Path, path: Path, session_flags: SessionFlags) -> None:
    from opweld_tools.trial.saved_requests import export_request
    from opweld_tools.trial.statistics import read_statistics

    candidates = [item for item in read_statistics(directory) if item.saved_request and not item.is_random]
    if not candidates:
        print("\nNo request was saved: no request of tensors to a deterministic model had different outputs.")
        return
    worst = max(candidates, key=lambda item: (item.mismatch_count > 0, item.saved_difference))
    arguments = ["opweld", "verify", str(export_request(worst, directory, path)), "--input", str(path)]
    print(f"\nThe saved request has a difference of {worst.saved_difference:.1e}. To reproduce it, run:")
    print(escape_text(shlex.join([*arguments, "--against", "onnxruntime", *session_flags.format_arguments()])))

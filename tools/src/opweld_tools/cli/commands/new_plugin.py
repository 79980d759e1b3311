"""`opweld new-plugin`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer


def command(
    directory: Annotated[Path, typer.Argument(metavar="NAME", help="The plugin's name, and the directory to create.")],
    numba: Annotated[bool, typer.Option("--numba", help="With a kernel in Python that Numba compiles.")] = False,
    native: Annotated[bool, typer.Option("--native", help="With a kernel in C++.")] = False,
    onednn: Annotated[
        bool, typer.Option("--onednn", help="With a kernel in C++ that runs a oneDNN primitive.")
    ] = False,
) -> None:
    """Write an installable plugin, with a working fusion and its tests."""
    from opweld import OptionError
    from opweld_tools.cli.scaffold import write_package

    if numba and (native or onednn):
        raise OptionError(f"--numba cannot be combined with {'--onednn' if onednn else '--native'}")
    name = write_package(directory, "numba" if numba else "onednn" if onednn else "native" if native else "python")
    print(f"Wrote the plugin {name}. Next:\n\n  cd {shlex.quote(str(directory))}\n  pip install '.[test]'\n  pytest")

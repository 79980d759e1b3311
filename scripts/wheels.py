"""Builds a publishable wheel of every package: python scripts/wheels.py OUTPUT_DIRECTORY [--install] [--pure]

It needs the dependency group `build`. A wheel is rebuilt only if its sources or the build settings have changed,
so the test environments share one build.
"""

import argparse
import fcntl
import hashlib
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import chdir
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MANIFESTS = [*sorted(ROOT.glob("*/pyproject.toml")), *sorted(ROOT.glob("plugins/*/pyproject.toml"))]
COMPILER_VARIABLES = ("CC", "CXX", "CXXFLAGS", "CMAKE_ARGS")
IGNORED_DIRECTORIES = {"__pycache__", "build", "tests"}


def is_compiled(package: Path) -> bool:
    return (package / "CMakeLists.txt").exists()


def compute_fingerprint(package: Path, repair: bool) -> str:
    settings = [sys.version, repair, *map(os.environ.get, COMPILER_VARIABLES)] if is_compiled(package) else []
    digest = hashlib.sha256(repr(settings).encode())
    for file in sorted([*ROOT.iterdir(), *MANIFESTS] if package == ROOT else package.rglob("*")):
        if file.is_file() and IGNORED_DIRECTORIES.isdisjoint(file.relative_to(package).parts):
            digest.update(os.fsencode(file) + file.read_bytes())
    return digest.hexdigest()


def build_wheel(package: Path, output_directory: Path, repair: bool) -> Path:
    backend = tomllib.loads((package / "pyproject.toml").read_text(encoding="utf-8"))["build-system"]["build-backend"]
    with tempfile.TemporaryDirectory() as scratch, chdir(package):
        wheel = Path(scratch, importlib.import_module(backend).build_wheel(scratch))
        if repair and is_compiled(package):
            # auditwheel adds the manylinux tag and bundles libgomp.
            subprocess.run([sys.executable, "-m", "auditwheel", "repair", "-w", f"{scratch}/out", wheel], check=True)
            (wheel,) = Path(scratch, "out").iterdir()
        return Path(shutil.move(wheel, output_directory / wheel.name))


def ensure_wheel(package: Path, output_directory: Path, repair: bool) -> Path:
    """Returns the cached wheel if it is up to date, and otherwise builds it. Concurrent callers wait for one build."""
    output_directory.mkdir(parents=True, exist_ok=True)
    tag = sys.implementation.cache_tag if is_compiled(package) else "py3"
    stamp, fingerprint = output_directory / f".{package.name}-{tag}", compute_fingerprint(package, repair)
    with stamp.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cached_fingerprint, _, name = stamp.read_text().partition(" ")
        if cached_fingerprint != fingerprint or not (output_directory / name).exists():
            name = build_wheel(package, output_directory, repair).name
            stamp.write_text(f"{fingerprint} {name}")
    return output_directory / name


def install_wheels(wheels: list[Path]) -> None:
    """Installs those of `wheels` that have changed since the last call in this environment."""
    stamp = Path(sys.prefix, ".opweld-wheels")
    installed = stamp.read_text().splitlines() if stamp.exists() else []
    entries = {f"{wheel} {wheel.stat().st_mtime_ns}": wheel for wheel in wheels}
    if changed := [wheel for entry, wheel in entries.items() if entry not in installed]:
        pip = [sys.executable, "-m", "pip", "install", "--quiet"]
        # Without --force-reinstall, pip skips a changed wheel of the same version.
        subprocess.run([*pip, "--no-deps", "--force-reinstall", *changed], check=True)
        subprocess.run([*pip, "--no-warn-conflicts", *wheels], check=True)
        stamp.write_text("\n".join(entries))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--install", action="store_true", help="also install the wheels in this environment")
    parser.add_argument("--pure", action="store_true", help="skip the packages that have C++")
    parser.add_argument(
        "--unrepaired", type=Path, metavar="DIRECTORY", help="put the C++ wheels here, linked to the system's libraries"
    )
    args = parser.parse_args()
    os.environ["OPWELD_RELEASE"] = "1"
    packages = [*(manifest.parent for manifest in MANIFESTS), ROOT]
    pure_directory, compiled_directory = args.output_directory, args.unrepaired or args.output_directory
    wheels = [
        ensure_wheel(
            package,
            (compiled_directory if is_compiled(package) else pure_directory).resolve(),
            repair=not args.unrepaired,
        )
        for package in packages
        if not (args.pure and is_compiled(package))
    ]
    if args.install:
        install_wheels(wheels)


if __name__ == "__main__":
    main()

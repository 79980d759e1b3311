"""Lists the members of the `opweld` metapackage: as directories in a checkout, as pinned versions in a release."""

import os
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

MEMBERS = ("core", "native", "tools", "plugins/*")


def list_requirements(root: str, *, pinned: bool) -> list[str]:
    files = [file for pattern in MEMBERS for file in sorted(Path(root).glob(f"{pattern}/pyproject.toml"))]
    projects = {file.parent: tomllib.loads(file.read_text(encoding="utf-8"))["project"] for file in files}
    return [
        project["name"] + (f"=={project['version']}" if pinned else f" @ {directory.as_uri()}")
        for directory, project in projects.items()
    ]


class MemberDependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        # An unpacked sdist has no members: its PKG-INFO has the pins.
        if dependencies := list_requirements(self.root, pinned=bool(os.environ.get("OPWELD_RELEASE"))):
            metadata["dependencies"] = dependencies


class PinnedSdist(BuildHookInterface):  # type: ignore[type-arg]
    """Pins an sdist's dependencies, as local paths are not portable and a metadata hook cannot see the target."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if pins := list_requirements(self.root, pinned=True):
            self.metadata.core.dependencies[:] = pins

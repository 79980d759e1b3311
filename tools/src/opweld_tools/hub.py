"""Models at `hf://` addresses."""

from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from opweld import ModelError


class HubFile:
    """A model on the hub, and the files beside it. Each file is requested once."""

    def __init__(self, address: str) -> None:
        format_error = f"{address!r} is not of the form hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE"
        try:
            self._type, self._repo, self._revision, file = _parse_address(address)
        except (ValueError, OSError, NotImplementedError) as error:
            raise ModelError(f"{format_error}: {error}") from error
        if not file or self._type not in huggingface_hub.constants.REPO_TYPES:
            raise ModelError(format_error)
        self._file = PurePosixPath(file)
        self._downloaded: dict[PurePosixPath, Path] = {}

    def download_model(self) -> Path:
        if self._file not in self._downloaded:
            self._downloaded[self._file] = self._get_local_path(self._file, self._revision)
        return self._downloaded[self._file]

    def download_external_data(self, location: str) -> Path:
        file, model = self._file.parent / location, self.download_model()
        if file not in self._downloaded:
            path = self._get_local_path(file, self._revision)
            if path != model.parent / location:  # the branch has a newer commit: use that of the model's snapshot
                path = self._get_local_path(file, model.parents[len(self._file.parts) - 1].name)
            self._downloaded[file] = path
        return self._downloaded[file]

    def _get_local_path(self, file: PurePosixPath, revision: str | None) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(self._repo, str(file), repo_type=self._type, revision=revision))
        except Exception as error:  # its errors, and those of its HTTP client, have no common base class
            raise ModelError(f"cannot download {str(file)!r} from {self._repo!r}: {error}") from error


def _parse_address(address: str) -> tuple[str, str, str | None, str]:
    """Returns the repository's type and name, the revision and the file path."""
    if hasattr(huggingface_hub, "parse_hf_uri"):
        uri = huggingface_hub.parse_hf_uri(address)
        return uri.type, uri.id, uri.revision, uri.path_in_repo
    # transformers 4 pins the library below 1.0, whose only parser is HfFileSystem, which queries the hub.
    file_system: Any = huggingface_hub.HfFileSystem(skip_instance_cache=True)
    file_system._repo_and_revision_exist = lambda *_: (True, None)
    resolved = file_system.resolve_path(address.replace("hf://models/", "hf://", 1))
    return resolved.repo_type, resolved.repo_id, resolved.revision, resolved.path_in_repo

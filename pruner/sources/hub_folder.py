"""The files of a `transformers` model: in a folder, or on the hub at one revision."""

import json
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from ..errors import InputError
from .request import fetching


@dataclass(frozen=True)
class HubFolder:
    name: str
    revision: str | None = None  # The hub's commit. A folder has none.

    @classmethod
    def pinned(cls, name: str) -> "HubFolder":
        """Fix the revision at the hub's present one, so that all files come from the same."""
        if Path(name).is_dir():
            return cls(name)
        from huggingface_hub import hf_hub_download

        with fetching(f"hf:{name}"):
            return cls(name, Path(hf_hub_download(name, "config.json")).parent.name)

    def __str__(self) -> str:
        return f"hf:{self.name}"

    def open(self, factory: Any, **options: Any) -> Any:
        """Call `factory.from_pretrained` on these files, without running any of them."""
        return factory.from_pretrained(self.name, revision=self.revision, trust_remote_code=False, **options)

    def read(self, file: str, must_know: bool = True) -> Any:
        """Read a JSON file. None means that there is no such file or, unless `must_know`, no telling."""
        path = self._fetched(file, must_know) if self.revision else Path(self.name, file)
        with fetching(f"{file} of {self}"):
            return json.loads(path.read_bytes()) if path and path.is_file() else None

    def _fetched(self, file: str, must_know: bool) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        # The cache also remembers which files a revision lacks.
        if (known := try_to_load_from_cache(self.name, file, revision=self.revision)) is not None:
            return Path(known) if isinstance(known, str) else None
        with fetching(f"{file} of {self}"):
            try:
                return Path(hf_hub_download(self.name, file, revision=self.revision))
            except errors.LocalEntryNotFoundError as error:
                # A mirror's "not found" lacks the hub's own code for it, and so ends up here.
                answer = getattr(error.__cause__, "response", None)
                if must_know and getattr(answer, "status_code", None) != HTTPStatus.NOT_FOUND:
                    raise InputError(
                        f"The hub is out of reach, and {file} of {self} is not in the cache. It may change "
                        "the model's answers, such as its pooling. Run once online, or give a folder."
                    ) from error
            except errors.EntryNotFoundError:
                pass
        return None

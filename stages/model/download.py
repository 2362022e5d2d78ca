"""The tensors that `--weights` names, from a file or a URL."""

import base64
import hashlib
import shutil
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import Request, urlopen

import filelock

from infoprune.errors import InputError
from infoprune.sources.weights import State, read_weights

from ..config.urls import STORED, Url


def read_state(weights: str, allow_pickle: bool, home: Path) -> State:
    """A download is kept in `home`, where a resumed run finds it without the URL's secrets."""
    if "://" not in weights:
        return read_weights(Path(weights), allow_pickle)
    url, folder = Url(weights), home / "weights"
    may_fetch, names = not url.whole.endswith(STORED), (url.whole.removesuffix(STORED), url + STORED)
    path, latest = (folder / hashlib.sha256(each.encode()).hexdigest()[:16] for each in names)
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(latest.with_suffix(".lock")):
        if not may_fetch and latest.exists():
            path = folder / Path(latest.read_text()).name
        if not may_fetch and not path.is_file():
            raise InputError(
                "The run's weights are not in the cache, and a folder's URL is never fetched. "
                f"Add it, with its token if it has one: --weights {url}"
            )
        if not path.exists():
            _download(url.whole, path)
        latest.write_text(path.name)
    try:
        return read_weights(path, allow_pickle)
    except InputError:
        if may_fetch:
            path.unlink(missing_ok=True)  # Perhaps an error page or half a file: fetch it again next time.
        raise


def _download(url: str, path: Path) -> None:
    try:
        login, _, host = (parts := urlsplit(url)).netloc.rpartition("@")
        request = Request(parts._replace(netloc=host).geturl(), headers={"User-Agent": "infoprune"})
        if login:
            secret = base64.b64encode(unquote_to_bytes(login if ":" in login else f"{login}:")).decode()
            request.add_unredirected_header("Authorization", f"Basic {secret}")
        with urlopen(request) as response, path.with_suffix(".partial").open("wb") as file:
            shutil.copyfileobj(response, file)
        Path(file.name).replace(path)
    except (OSError, ValueError, HTTPException) as error:
        # Only an OSError's own words are sure not to repeat parts of the URL.
        reason = error if isinstance(error, OSError) else "the URL or the server's answer is malformed"
        raise InputError(f"Could not download --weights ({reason}). Check the URL.") from None

"""A model on the Hugging Face Hub: small files first, headers by range, weights only when they will be read."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
    httpx,  # httpx2 from 2.0
)
from tqdm import tqdm

from lowvram_init.checkpoint.remote import RemoteFile
from lowvram_init.errors import CheckpointError, first_line
from lowvram_init.system.log import ByteProgress
from lowvram_init.system.patching import patched

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_LAPSES = (httpx.TimeoutException, httpx.RemoteProtocolError)  # With no connection at all, waiting would not help.
_MOST_WAITS = 4
_MOST_KEPT = 64
# A plan opens each file several times. A path in the cache names its commit, and so its bytes.
_remote_files: dict[Path, RemoteFile] = {}

T = TypeVar("T")


def offline() -> contextlib.AbstractContextManager[None]:
    """Inside, only the Hub's cache is used."""
    return patched(hub.constants, "HF_HUB_OFFLINE", True)


class _DownloadProgress(ByteProgress):
    """The Hub's own bar stays hidden where stderr is not a terminal, as under a server."""

    def __init__(self, total: int, desc: str = "Downloading", initial: int = 0, **style: object) -> None:
        super().__init__(total, desc, initial)


class _NoProgress(tqdm):
    """Configs come within moments, and a bar for them would stand in front of every message."""

    def __init__(self, *args: Any, **style: Any) -> None:
        super().__init__(*args, **style | {"disable": True})


def _busy_answer(error: BaseException | None) -> httpx.Response | None:
    """The Hub's answer behind an error, if it was 429 or 5xx."""
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    if error is None:
        return None
    is_busy = error.response.is_server_error or error.response.status_code == httpx.codes.TOO_MANY_REQUESTS
    return error.response if is_busy else None


def _patiently(call: Callable[[], T]) -> T:
    """The client backs off for files, but not for a repository's commit or its list of files."""
    for _ in range(_MOST_WAITS):
        try:
            return call()
        except (OSError, httpx.HTTPError) as error:
            answer = _busy_answer(error)
            if answer is None or "/api/" not in answer.url.path:
                raise
            http_backoff("GET", str(answer.url), headers=build_hf_headers(), timeout=30)
    return call()


def _part_of(response: httpx.Response, offset: int, count: int) -> bytes:
    if response.is_error:
        response.read()
        hf_raise_for_status(response)
    skip = 0 if response.status_code == httpx.codes.PARTIAL_CONTENT else offset  # Some mirrors ignore ranges.
    data = bytearray()
    for chunk in response.iter_bytes():
        data += chunk[skip:]
        skip = max(0, skip - len(chunk))
        if len(data) >= count:
            break
    return bytes(data[:count])


class HubModel:
    """One commit of one repository."""

    def __init__(self, repo_id: str, revision: str | None, cache_dir: str | None = None) -> None:
        self.repo_id, self.revision, self.cache_dir = repo_id, revision, cache_dir
        with self._explained("its configs"):
            self.folder = _patiently(self._download_small_files)
        self.commit = self.folder.name

    def _download_small_files(self) -> Path:
        try:
            return self._snapshot(local_files_only=False)
        except (errors.OfflineModeIsEnabled, httpx.ConnectError, httpx.TimeoutException):
            # The client falls back to its cache for a branch, but not for a commit whose list of files it lacks.
            with contextlib.suppress(errors.LocalEntryNotFoundError):
                return self._snapshot(local_files_only=True)
            raise

    def _snapshot(self, local_files_only: bool) -> Path:
        folder = hub.snapshot_download(
            self.repo_id,
            revision=self.revision,
            cache_dir=self.cache_dir,
            allow_patterns=_SMALL_FILES,
            local_files_only=local_files_only,
            tqdm_class=_NoProgress,
        )
        return Path(folder)

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """Every file of the commit. It is empty where neither the cache nor the Hub can give the list."""
        with self._explained("its list of files"):
            try:
                entries = _patiently(self._list_files)
            except (errors.OfflineModeIsEnabled, httpx.TransportError):
                return {}
        return {entry.path: entry.size for entry in entries}

    def _list_files(self) -> list[hub.RepoFile]:
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            return hub.get_cached_repo_tree(self.repo_id, revision=self.commit, cache_dir=self.cache_dir)
        entries = hub.list_repo_tree(self.repo_id, revision=self.commit, recursive=True)
        return [entry for entry in entries if isinstance(entry, hub.RepoFile)]

    def open(self, name: str) -> RemoteFile:
        path = self.folder / name
        if path not in _remote_files:
            if len(_remote_files) >= _MOST_KEPT:
                del _remote_files[next(iter(_remote_files))]
            _remote_files[path] = RemoteFile(self.sizes[name], functools.partial(self._request, name))
        return _remote_files[path]

    def _request(self, name: str, offset: int, count: int) -> bytes:
        url = hub.hf_hub_url(self.repo_id, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
        with self._explained(name):
            with http_stream_backoff("GET", url, headers=headers, timeout=30, retry_on_exceptions=_LAPSES) as response:
                data = _part_of(response, offset, count)
            if len(data) != count:
                raise OSError(f"it sent {len(data):,} of {count:,} bytes")
        return data

    def download(self, name: str) -> None:
        _remote_files.pop(self.folder / name, None)
        with self._explained(name):
            hub.hf_hub_download(
                self.repo_id, name, revision=self.commit, cache_dir=self.cache_dir, tqdm_class=_DownloadProgress
            )

    @contextlib.contextmanager
    def _explained(self, wanted: str) -> Iterator[None]:
        model = repr(self.repo_id)
        try:
            yield
        except errors.HFValidationError as error:
            raise CheckpointError(f"{model} is neither a folder nor a Hub id. Check the path.") from error
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"{model} is gated. Accept its terms on its Hub page, then run `hf auth login`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(
                f"{model} has no revision {self.revision!r}. Use a branch, tag or commit from its Hub page."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise CheckpointError(
                f"{model} is neither a folder nor a model on the Hub. Check the name; if the model is private, "
                "run `hf auth login`."
            ) from error
        except (OSError, httpx.HTTPError) as error:
            if hub.constants.HF_HUB_OFFLINE:
                raise CheckpointError(
                    f"{model} is not a folder, the Hub cache lacks {wanted}, and HF_HUB_OFFLINE is set, or "
                    "local_files_only. Unset it for one run."
                ) from error
            if (answer := _busy_answer(error)) is not None:
                cure = "Wait a few minutes" if answer.is_server_error else "Wait a few minutes, or run `hf auth login`"
                raise CheckpointError(
                    f"Could not fetch {wanted} for {model}: the Hub kept answering {answer.status_code} "
                    f"({answer.reason_phrase}). {cure}, and run again: finished files are kept."
                ) from error
            raise CheckpointError(
                f"Could not fetch {wanted} for {model} from the Hub ({first_line(error.__cause__ or error)}). "
                "Check the connection and the free disk space, and run again: finished files are kept."
            ) from error

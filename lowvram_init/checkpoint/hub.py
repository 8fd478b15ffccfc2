"""A model on the Hugging Face Hub: small files first, headers by range, weights only when they will be read."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx  # httpx2 from 2.0

from lowvram_init.errors import CheckpointError, first_line
from lowvram_init.system.log import ByteProgress
from lowvram_init.system.patching import patched

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def offline() -> contextlib.AbstractContextManager[None]:
    """Inside, only the Hub's cache is used."""
    return patched(hub.constants, "HF_HUB_OFFLINE", True)


class _DownloadProgress(ByteProgress):
    """The Hub's own bar stays hidden where stderr is not a terminal, as under a server."""

    def __init__(self, total: int, desc: str = "Downloading", initial: int = 0, **style: object) -> None:
        super().__init__(total, desc, initial)


class HubModel:
    """One commit of one repository."""

    def __init__(self, repo_id: str, revision: str | None, cache_dir: str | None = None) -> None:
        self.repo_id, self.revision, self.cache_dir = repo_id, revision, cache_dir
        with self._explained("its configs"):
            self.folder = Path(
                hub.snapshot_download(repo_id, revision=revision, cache_dir=cache_dir, allow_patterns=_SMALL_FILES)
            )
        self.commit = self.folder.name

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """Every file of the commit. Empty when the Hub is out of reach: then the cache is all there is."""
        try:
            entries = hub.list_repo_tree(self.repo_id, revision=self.commit, recursive=True)
            return {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}
        except (errors.OfflineModeIsEnabled, httpx.HTTPError):
            return {}

    def read(self, name: str, offset: int, count: int) -> bytes:
        url = hub.hf_hub_url(self.repo_id, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
        with self._explained(name), get_session().stream("GET", url, headers=headers, timeout=30) as response:
            if response.is_error:
                response.read()
                hf_raise_for_status(response)
            skip = 0 if response.status_code == httpx.codes.PARTIAL_CONTENT else offset  # some mirrors ignore ranges
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skip + count:
                    break
            return bytes(data[skip : skip + count])

    def download(self, name: str) -> None:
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
            raise CheckpointError(
                f"Could not fetch {wanted} for {model} from the Hub ({first_line(error.__cause__ or error)}). "
                "Check the connection and the free disk space, and run again: finished files are kept."
            ) from error

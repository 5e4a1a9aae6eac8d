"""A model's files, whole or in part, from the Hugging Face hub or from its cache on this machine."""

import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import huggingface_hub
from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from msgspec import Meta

from ringlet._log import log
from ringlet._models.files import CONFIG
from ringlet._network.tasks import in_thread
from ringlet._wire import Packed

REPOSITORY = r"^(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}\Z"
PATIENCE = 20.0
# For the hub to say whether it has a newer version of a model that is in the cache.
PATIENCE_WITH_CACHE = 3.0
TRIES, RETRY_AFTER = 3, 2.0
_NO_MODEL = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)


class HubModel(Packed, frozen=True):
    """Its methods raise `ConnectionError` with a clause on the cause."""

    repository: Annotated[str, Meta(pattern=REPOSITORY)]
    commit: Annotated[str, Meta(pattern=r"^[0-9a-f]{40}\Z")]

    def cached(self, name: str) -> Path | None:
        found = huggingface_hub.try_to_load_from_cache(self.repository, name, revision=self.commit)
        return Path(found) if isinstance(found, str) else None

    def has(self, name: str, *, download: bool) -> bool:
        if known := huggingface_hub.try_to_load_from_cache(self.repository, name, revision=self.commit):
            return isinstance(known, str)  # The cache also remembers what the hub lacks.
        fetch: Callable[..., object] = huggingface_hub.hf_hub_download
        return bool(_ask(lambda: fetch(self.repository, name, revision=self.commit, dry_run=not download)))

    def names_in(self, folder: str) -> list[str]:
        def ask() -> list[str]:  # The client's own listing has no timeout.
            url = f"{constants.ENDPOINT}/api/models/{self.repository}/tree/{self.commit}/{folder}"
            reply = get_session().get(url, headers=build_hf_headers(), timeout=PATIENCE)
            hf_raise_for_status(reply)
            return [file["path"] for file in reply.json()]

        return _ask(ask) or []

    def stream(self, name: str, nbytes: int, offset: int) -> Iterator[bytes]:
        """By a range request."""
        try:
            url = huggingface_hub.hf_hub_url(self.repository, name, revision=self.commit)
            headers = {"Range": f"bytes={offset}-{offset + nbytes - 1}", "Accept-Encoding": "identity"}
            with get_session().stream(
                "GET", url, headers=build_hf_headers() | headers, follow_redirects=True, timeout=PATIENCE
            ) as reply:
                hf_raise_for_status(reply)
                if reply.status_code != 206:
                    raise ValueError("it does not send parts of files")
                yield from reply.iter_bytes(1 << 20)
        except Exception as error:  # The hub's releases use different HTTP libraries.
            raise ConnectionError(_cause(error)) from None


def find(repository: str, revision: str | None) -> tuple[Path, str]:
    """The model's folder in the cache, which its commit names, and why the hub is of no use, if it is not."""
    cached = huggingface_hub.try_to_load_from_cache(repository, CONFIG, revision=revision)
    url = huggingface_hub.hf_hub_url(repository, CONFIG, revision=revision)
    patience, tries = (PATIENCE_WITH_CACHE, 1) if isinstance(cached, str) else (PATIENCE, TRIES)

    def look() -> object:
        # The client's own attempts take minutes to give up, and its timeout leaves out looking up the host.
        ask = functools.partial(huggingface_hub.get_hf_file_metadata, url, timeout=patience)
        return in_thread(ask, "ringlet-hub").result(patience)

    try:
        if not _ask(look, tries):
            raise ValueError("it has no config.json. Give the model itself, not an adapter or a GGUF of it")
        config = _ask(lambda: huggingface_hub.hf_hub_download(repository, CONFIG, revision=revision))
        return Path(config).parent, ""
    except ConnectionError as error:
        if not isinstance(cached, str):
            raise ValueError(f"there is no such folder, and {error}") from None
        log.warning("using the copy of %s in the cache, as %s", repository, str(error).partition(". ")[0])
        return Path(cached).parent, str(error)


def _ask(call: Callable[[], Any], tries: int = TRIES) -> Any:
    """What the call returns, or None if the hub says that it has no such file."""
    try:
        return call()
    except Exception as raised:
        # For whatever stops it from finding a file, the client blames the connection.
        error = (isinstance(raised, errors.LocalEntryNotFoundError) and raised.__cause__) or raised
        if _status(error) == 404 and not isinstance(error, _NO_MODEL):
            return None
        if tries == 1 or _status(raised) not in (429, 500, 502, 503, 504):
            raise ConnectionError(_cause(error)) from None
    time.sleep(RETRY_AFTER)
    return _ask(call, tries - 1)


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _cause(error: BaseException) -> str:
    status, said = _status(error), getattr(error, "server_message", None)
    answer = f"status {status}: {said}" if said else f"status {status}"
    match error:
        case errors.GatedRepoError():
            return "on the hub it is gated. Accept its terms there, and run `hf auth login`"
        case errors.RevisionNotFoundError():
            return "the hub has no such revision of it"
        case errors.RepositoryNotFoundError():
            return "the hub has no such model. If it is a private one, run `hf auth login`"
        case errors.OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE forbids asking the hub"
        case _ if status in (401, 403):
            return f"the hub refused access ({answer}). Run `hf auth login` with a token that may read it"
        case _ if status:
            return f"the hub is not serving it ({answer}). Try again later"
        case OSError(strerror=str()):
            return f"the hub's cache cannot be written: {error.strerror}. Mend that, or set HF_HUB_CACHE"
    return f"the connection to the hub failed ({str(error) or 'no answer'}). Try again when it is back"

"""Single tensors from the Hugging Face hub, or from its cache on this machine."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import huggingface_hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from msgspec import Meta

from ringlet._models.tensors import Tensor
from ringlet._wire import Packed

REPOSITORY = r"^(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}\Z"
_PATIENCE = 20.0


class HubModel(Packed, frozen=True):
    repository: Annotated[str, Meta(pattern=REPOSITORY)]
    commit: Annotated[str, Meta(pattern=r"^[0-9a-f]{40}\Z")]

    def cached(self, shard: str) -> Path | None:
        found = huggingface_hub.try_to_load_from_cache(self.repository, shard, revision=self.commit)
        return Path(found) if isinstance(found, str) else None

    def stream(self, tensor: Tensor, start: int) -> Iterator[bytes]:
        """The tensor's bytes from `start` on, by a range request. Raises `OSError`."""
        span = f"bytes={tensor.offset + start}-{tensor.offset + tensor.nbytes - 1}"
        try:
            url = huggingface_hub.hf_hub_url(self.repository, tensor.shard, revision=self.commit)
            headers = build_hf_headers() | {"Range": span, "Accept-Encoding": "identity"}
            session = huggingface_hub.get_session()
            with session.stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_PATIENCE
            ) as reply:
                if reply.status_code != 206:
                    raise ConnectionError(f"it answered with status {reply.status_code}")
                yield from reply.iter_bytes(1 << 20)
        except Exception as error:  # The hub's releases use different HTTP libraries.
            raise ConnectionError(str(error) or type(error).__name__) from None

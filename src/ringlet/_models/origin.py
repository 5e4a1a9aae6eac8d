"""The language model that the user named, as a folder or on the hub."""

import contextlib
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError

from ringlet._models import files
from ringlet._models.config import configure
from ringlet._models.folder import Folder
from ringlet._models.hub import REPOSITORY, HubModel
from ringlet._models.tensors import Tensor


class Origin(Folder):
    """Of a fine-tune's machines, only the one that starts the job opens it."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.hub: HubModel | None = None
        if (folder := Path(name).expanduser()).is_file():
            raise ValueError("it is a file. Give the folder that holds config.json and the safetensors files")
        if isinstance(name, str) and not folder.is_dir():
            folder = _download_config(name).parent
            self.hub = HubModel(name, folder.name)
        super().__init__(folder)
        # What `from_pretrained` takes.
        self.name = self.hub.repository if self.hub else str(folder.resolve())
        if (path := self._file(files.CONFIG)) is None:
            adapter = (folder / "adapter_config.json").exists()
            raise ValueError("it is an adapter. Give its base model" if adapter else "it has no config.json")
        self.settings = files.settings(files.CONFIG, path.read_bytes(), dict)
        self.config = configure(self.settings).get_text_config()

    def tokenizer(self) -> Any:
        revision = self.hub.commit if self.hub else None
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.name, revision=revision, trust_remote_code=False
            )
        except Exception as error:  # The tokenizers library raises no narrower class.
            raise ValueError(f"its tokenizer cannot be loaded: {error}") from None
        # With no files, transformers makes an empty tokenizer of the model's kind.
        if not getattr(tokenizer, "is_fast", False) or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("it has no tokenizer.json, nor files that convert to one")
        return tokenizer

    def files(self, tokenizer: Any) -> dict[str, bytes]:
        paths = [self._file(name) for name in files.NAMES if name not in files.TOKENIZER_FILES]
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            paths += [Path(folder, name) for name in files.TOKENIZER_FILES]
            return files.checked({path.name: path.read_bytes() for path in paths if path and path.exists()})

    def _list(self, shard: str) -> list[Tensor]:
        found = super()._list(shard)
        if small := [tensor for tensor in found if tensor.dtype.startswith(("F8", "I8"))]:
            raise ValueError(f"it is quantised: {small[0].name} has the type {small[0].dtype}")
        return found

    def _file(self, name: str) -> Path | None:
        if self.hub:
            with contextlib.suppress(EntryNotFoundError):
                huggingface_hub.hf_hub_download(self.hub.repository, name, revision=self.hub.commit)
        return super()._file(name)


def _download_config(name: str) -> Path:
    if not re.match(REPOSITORY, name):
        raise ValueError("there is no such folder. A model on the hub is named as OWNER/NAME")
    try:
        return Path(huggingface_hub.hf_hub_download(name, files.CONFIG))
    except GatedRepoError:
        raise ValueError("it is gated. Accept its terms on the hub, and run `hf auth login`") from None
    except (OSError, ValueError, EntryNotFoundError) as error:
        reason = " ".join(str(error).split())
        raise ValueError(f"there is no such folder, and the hub did not give it: {reason}") from None

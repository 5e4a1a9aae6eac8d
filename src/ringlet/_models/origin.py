"""The language model that the user named, as a folder or on the hub."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

import transformers

from ringlet._models import files, hub
from ringlet._models.config import configure
from ringlet._models.folder import Folder
from ringlet._models.tensors import Tensor

# A processor's template, which some models have in place of the tokenizer's.
_PROCESSORS_TEMPLATE = "chat_template.json"
_TOKENIZER_EXTRAS = ("special_tokens_map.json", "added_tokens.json")
# What transformers converts if there is no tokenizer.json.
_VOCABULARIES = ("tokenizer.model", "tekken.json", "vocab.json", "merges.txt", "vocab.txt", "spiece.model")


class Origin(Folder):
    """Of a fine-tune's machines, only the one that starts the job opens it."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.hub: hub.HubModel | None = None
        # Why the hub is of no use, so that only its cache is read.
        self._trouble = ""
        if (folder := Path(name).expanduser()).is_file():
            raise ValueError("it is a file. Give the folder that holds config.json and the safetensors files")
        if isinstance(name, str) and not folder.is_dir():
            if not re.match(hub.REPOSITORY, name):
                raise ValueError("there is no such folder. A model on the hub is named as OWNER/NAME")
            folder, self._trouble = hub.find(name, revision)
            self.hub = hub.HubModel(name, folder.name)
        elif revision:
            raise ValueError("it is a folder, and --revision is for a model on the hub")
        super().__init__(folder)
        # What `from_pretrained` takes.
        self.name = self.hub.repository if self.hub else str(folder.resolve())
        if (path := self.file(files.CONFIG)) is None:
            adapter = (folder / "adapter_config.json").exists()
            raise ValueError("it is an adapter. Give its base model" if adapter else "it has no config.json")
        self.settings = files.settings(files.CONFIG, path.read_bytes(), dict)
        self.config = configure(self.settings).get_text_config()

    def tokenizer(self) -> Any:
        # transformers would take a file that it fails to download for one that the model does not have.
        wanted = [*files.TOKENIZER_FILES, *_TOKENIZER_EXTRAS]
        wanted += () if self.file(files.TOKENIZER) else _VOCABULARIES
        if self.hub and not self._trouble:
            wanted += filter(files.NAMED_TEMPLATE.fullmatch, self.hub.names_in(files.TEMPLATES))
        for name in filter(self.file, [files.CONFIG, *wanted]):
            if name.endswith("config.json"):  # transformers would open these, wherever they are on the disk.
                found = files.settings(name, (self.folder / name).read_bytes(), dict)
                if "/" in str([found.get("configuration_files"), found.get("fast_tokenizer_files")]):
                    raise ValueError(f"its {name} names a file outside the model's folder")
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.name,
                revision=self.hub.commit if self.hub else None,
                local_files_only=True,
                trust_remote_code=False,
                mistral_format=False,  # That tokenizer has neither a tokenizer.json nor a chat template.
            )
        except Exception as error:  # The tokenizers library raises no narrower class.
            raise self._lack(f"its tokenizer cannot be loaded: {error}") from None
        # With no files, transformers makes an empty tokenizer of the model's kind.
        if not getattr(tokenizer, "is_fast", False) or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise self._lack("it has no tokenizer.json, nor files that convert to one")
        if not tokenizer.chat_template and (path := self.file(_PROCESSORS_TEMPLATE)):
            tokenizer.chat_template = files.settings(path.name, path.read_bytes()).get("chat_template")
        return tokenizer

    def files(self, tokenizer: Any) -> dict[str, bytes]:
        paths = {name: self.file(name) for name in files.NAMES if name not in files.TOKENIZER_FILES}
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            paths |= {name: Path(folder, name) for name in files.TOKENIZER_FILES}
            paths |= {
                f"{files.TEMPLATES}/{p.name}": p for p in sorted(Path(folder).glob(f"{files.TEMPLATES}/*"))
            }
            return files.checked(
                {name: path.read_bytes() for name, path in paths.items() if path and path.exists()}
            )

    def read(self, shard: str, nbytes: int, offset: int) -> bytes:
        """A file that is not in the cache is not downloaded for this."""
        if self.hub and not self.hub.cached(shard):
            return b"".join(self.hub.stream(shard, nbytes, offset))
        return super().read(shard, nbytes, offset)

    def _has(self, name: str, *, download: bool = False) -> bool:
        return self.hub.has(name, download=download) if self.hub and not self._trouble else super()._has(name)

    def _lack(self, clause: str) -> ValueError:
        return ValueError(
            f"not all of it is in the hub's cache, and {self._trouble}" if self._trouble else clause
        )

    def _list(self, shard: str) -> list[Tensor]:
        found = super()._list(shard)
        if small := [tensor for tensor in found if tensor.dtype.startswith(("F8", "I8"))]:
            raise ValueError(f"it is quantised: {small[0].name} has the type {small[0].dtype}")
        return found

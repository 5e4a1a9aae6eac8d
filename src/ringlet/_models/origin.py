"""The model that the user named, as a folder or on the hub. Only the machine that starts a job opens it."""

import contextlib
import re
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ringlet._models import files, tensors
from ringlet._models.hub import REPOSITORY, HubModel

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class Origin:
    """Its methods raise `ValueError` with a clause on the model, such as "it has no tokenizer"."""

    def __init__(self, name: str) -> None:
        self.hub: HubModel | None = None
        self.folder = Path(name).expanduser()
        if self.folder.is_file():
            raise ValueError("it is a file. Give the folder that holds config.json and the safetensors files")
        if not self.folder.is_dir():
            self.folder = _download_config(name).parent
            self.hub = HubModel(name, self.folder.name)
        # What `from_pretrained` takes.
        self.name = name if self.hub else str(self.folder.resolve())
        self.config = self._read_config()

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

    def tensors(self) -> list[tensors.Tensor]:
        """Download the weights if need be, and hash them."""
        if single := self._file(_SINGLE):
            return tensors.index([single])
        if (index := self._file(_INDEX)) is None:
            offline = ", or they are not downloaded and the hub cannot be reached" if self.hub else ""
            raise ValueError(
                f"it has no safetensors weights{offline}. Weights in .bin files are never opened, as they "
                "can run code: convert them with `save_pretrained`"
            )
        shards = []
        for name in sorted(
            set(map(str, files.settings(_INDEX, index.read_bytes()).get("weight_map", {}).values()))
        ):
            if not re.match(tensors.SHARD_NAME, name) or (shard := self._file(name)) is None:
                raise ValueError(f"it lacks '{name}', which {_INDEX} names")
            shards.append(shard)
        return tensors.index(shards)

    def _read_config(self) -> Any:
        if (path := self._file(files.CONFIG)) is None:
            adapter = (self.folder / "adapter_config.json").exists()
            raise ValueError("it is an adapter. Give its base model" if adapter else "it has no config.json")
        settings = files.settings(files.CONFIG, path.read_bytes())
        if "quantization_config" in settings or "quantization" in settings:
            raise ValueError("it is quantised. Give the model that it was made from")
        if (kind := str(settings.get("model_type"))) not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise ValueError(
                f"transformers {transformers.__version__} has no causal language model of the type '{kind}', "
                "and code from a model's repository is never run"
            )
        try:
            return transformers.CONFIG_MAPPING[kind].from_dict(settings).get_text_config()
        except Exception as error:  # Each model checks its settings in its own way.
            raise ValueError(f"its config.json is not valid: {error}") from None

    def _file(self, name: str) -> Path | None:
        if self.hub:
            with contextlib.suppress(EntryNotFoundError):
                huggingface_hub.hf_hub_download(self.hub.repository, name, revision=self.hub.commit)
        return path if (path := self.folder / name).is_file() else None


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

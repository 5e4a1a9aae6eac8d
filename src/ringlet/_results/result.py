"""A fine-tune's output folder as its user opens it: the record, the tokenizer and the base model."""

import functools
from pathlib import Path

import msgspec
import transformers

from ringlet._finetune import endings, output
from ringlet._finetune.data.chat import Passage, Renderer
from ringlet._finetune.data.messages import Message, turn
from ringlet._finetune.data.records import Conversation
from ringlet._finetune.data.template import ANSWER
from ringlet._log import log
from ringlet._models import files
from ringlet._models.folder import Folder, naming
from ringlet._models.origin import Origin
from ringlet._models.tensors import model_digest


class Result:
    """Only reads the folder, so the run may still be going. Everything here raises `ValueError`."""

    def __init__(self, folder: Path, base: str | None = None) -> None:
        """`base` is where the base model is, if not where the run found it."""
        self.folder, self._given_base = folder, base
        with naming(folder):
            if not (folder / output.RECORD).is_file():
                raise ValueError(f"it has no {output.RECORD}. Give the --output folder of `ringlet finetune`")
            self.record = msgspec.json.decode((folder / output.RECORD).read_bytes(), type=output.Record)
            self.recipe, self.full = self.record.recipe, self.record.recipe.lora_rank is None
            path = folder / (output.MODEL if self.full else output.ADAPTER)
            if not (path.is_file() and Folder(path).listed):
                raise ValueError("its run has no result yet. Repeat the run's command to finish it")
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, local_files_only=True, trust_remote_code=False, mistral_format=False
            )
            model = Origin(folder) if self.full else None
            config = b"{}" if self.full else (folder / output.ADAPTER_CONFIG).read_bytes()
            self.adapter_config = files.settings(output.ADAPTER_CONFIG, config)
        #: The weights that are the result, or that its adapter goes on.
        self.weights = model or self.base
        #: All that a model folder needs beside its weights.
        self.files = self.weights.files(self.tokenizer)
        if (own := folder / endings.GENERATION).is_file():
            self.files[own.name] = own.read_bytes()
        generation = endings.generation_settings(self.weights, self.files)
        self.stopping = endings.stopping_for(self.weights, self.tokenizer, generation, look=False)
        self.stop = sorted(self.stopping.ids)
        self.files[endings.GENERATION] = files.to_json(generation | {"eos_token_id": self.stop})

    @functools.cached_property
    def base(self) -> Origin:
        """Downloaded if need be, and checked to be the model that the run trained."""
        record, given = self.record, self._given_base
        # Release 0.1.0 could record a path that starts from the folder of the command.
        beside = self.folder.resolve().parent / record.model
        name = given or (str(beside) if not record.commit and beside.is_dir() else record.model)
        try:
            with naming(name):
                origin = Origin(name, record.commit if name == record.model else None)
                settings = files.settings(files.CONFIG, files.to_json(origin.settings))
                with origin.hashing() as hashed:
                    digest = model_digest(hashed(), files.to_json(settings))
        except ValueError as error:
            advice = "" if given else " If this result's base is elsewhere, name it with --base."
            raise ValueError(f"{error}{advice}") from None
        if digest != self.recipe.model:
            fault = f"{name} is not the model that {self.folder} was trained on"
            if not given:
                raise ValueError(f"{fault}: it has changed since. Name the right one with --base.")
            log.warning("%s, so the answers will differ", fault)
        return origin

    def prompt(self, messages: list[Message]) -> Passage:
        """The text that would have come before the next answer in training. Raises `BadData`."""
        if not self.tokenizer.chat_template:  # Then training saw no turns.
            return Passage(messages[-1]["content"], [], templated=False)
        chat = Conversation("its last message", [*messages, turn("assistant", ANSWER)], [len(messages)])
        passage = Renderer(self.tokenizer, self.stopping, self.recipe.max_length).passages(chat)[0][-1]
        return Passage(passage.text[: passage.spans[-1][0]], [], passage.templated)

"""A conversation with one model, in the template and with the stop tokens of training."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from ringlet._finetune.data import naming
from ringlet._finetune.data.encoding import tokenise
from ringlet._finetune.data.messages import Message, turn
from ringlet._log import log
from ringlet._results.result import Result


@dataclass
class Chat:
    result: Result
    model: Callable[[], Any]
    system: str | None
    max_tokens: int
    turns: list[Message] = field(default_factory=list)

    def answer(self, question: str, show: Callable[[str], object]) -> bool:
        """Gives `show` each piece as it comes. Returns whether the model ended the answer itself."""
        result, model = self.result, self.model()
        limit = getattr(result.weights.config, "max_position_embeddings", None) or 1 << 30
        while len(ids := self._prompt(question)) > limit - min(self.max_tokens, limit // 4) and self.turns:
            log.warning("forgetting the oldest turn, as the model takes only %d tokens", limit)
            del self.turns[:2]
        if not 0 < len(ids) < limit:
            raise ValueError(f"The prompt has {len(ids):,} tokens, and the model takes 1 to {limit - 1:,}.")

        streamer, inputs = _Streamer(result, show), torch.tensor([ids], device=model.device)
        tokens = model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(self.max_tokens, limit - len(ids)),
            eos_token_id=result.stop,
            pad_token_id=result.stop[0],
            use_cache=True,
            streamer=streamer,
        )
        self.turns += [turn("user", question), turn("assistant", streamer.text)]
        return int(tokens[0, -1]) in result.stop

    def _prompt(self, question: str) -> list[int]:
        system = [turn("system", self.system)] if self.system else []
        messages = [*system, *self.turns, turn("user", question)]
        with naming("This chat"):
            ids: list[int] = tokenise(self.result.prompt(messages), self.result.tokenizer)[0].tolist()
        return ids


class _Streamer(transformers.TextStreamer):  # type: ignore[misc]
    def __init__(self, result: Result, show: Callable[[str], object]) -> None:
        super().__init__(result.tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._stop, self._show, self.text = result.stop, show, ""

    def put(self, value: torch.Tensor) -> None:
        # A stop token need not be a special one.
        if self.next_tokens_are_prompt or int(value) not in self._stop:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        piece = text if self.text else text.lstrip()
        self.text += piece
        self._show(piece)

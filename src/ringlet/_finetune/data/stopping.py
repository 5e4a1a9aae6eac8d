"""Chooses the token that ends an answer: one that the model can learn to write, and that generation stops on.

LoRA leaves the output layer frozen. A base model's tokenizer often has tokens that its training never saw,
such as ChatML's `<|im_end|>`, and no adapter can make one of them likelier than the others.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ringlet._finetune.data.rows import BadData


def spares(tokenizer: Any) -> list[int]:
    """The special tokens, the best at ending an answer first."""
    first = tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id
    return [token for token in (*first, *tokenizer.all_special_ids) if token is not None]


class Stopping:
    """Changes the tokenizer's `eos_token`, if it has none that can be learnt."""

    def __init__(self, tokenizer: Any, configured: Sequence[int], learnable: Callable[[int], bool]) -> None:
        """`configured` are the tokens on which the model's own settings stop generation."""
        self._tokenizer, self._learnable = tokenizer, learnable
        known = [tokenizer.eos_token_id, *configured]
        # What the result must stop on, which grows as answers are ended.
        self.ids = {token for token in known if token is not None and 0 <= token < len(tokenizer)}
        if not (stops := [token for token in known if token in self.ids and learnable(token)]):
            # If no token seems to have been trained, then the weights tell nothing about it.
            choices = [*filter(learnable, spares(tokenizer)), *self.ids]
            if not choices:
                raise BadData("the model's tokenizer has no special token to end an answer with")
            stops = choices[:1]
        self.ids.update(stops)
        self._stops: tuple[str, ...] = tuple(tokenizer.convert_ids_to_tokens(stops))
        self.end, self.notes = self._stops[0], set[str]()
        if (old := tokenizer.eos_token) != self.end:
            self.notes.add(f"The result's end token is {self.end}, as the model never learnt {old}")
            tokenizer.eos_token = self.end
        if configured and tokenizer.eos_token_id not in configured:
            self.notes.add(f"To stop on {self.end}, `generate` needs the result's generation_config.json")
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, [*added, self.end])))
        any_stop = "|".join(map(re.escape, self._stops))
        self._through_stop = re.compile(rf".*(?:{any_stop})\s*", re.DOTALL)
        self._last_stops = re.compile(rf"(?:(?:{any_stop})\s*)+\Z")

    def stripped(self, text: str) -> str:
        """Without the stop tokens at its end."""
        return self._last_stops.sub("", text) if text.rstrip().endswith(self._stops) else text

    def ended(self, answer: str, closing: str = "", opening: str = "") -> str:
        """An answer as the template wrote it, made to end in a stop token.

        `closing` is what the template writes after a plain answer, and `opening` what it starts the next turn
        with. In GLM's templates, which close nothing, the opening token is the one that stops generation.
        """
        closer = self.special.search(closing)
        unfit = closer and not (self._can_learn(closer[0]) and self._through_stop.match(closing))
        if closer and unfit and (at := answer.rfind(closer[0])) >= 0:
            self.notes.add(f"Answers end in {self.end}, as the model does not stop on {closer[0]}")
            return self.stripped(answer[:at]) + self.end
        if (found := self._through_stop.match(answer)) and closing.endswith(answer[found.end() :]):
            return found[0]
        opener = None if closing.strip() else self.special.match(opening.lstrip())
        if opener and self._can_learn(opener[0]):
            self.ids.add(self._tokenizer.convert_tokens_to_ids(opener[0]))
            answer += opening[: opening.index(opener[0])] + opener[0]
        return answer if answer.endswith(self._stops) else answer + self.end

    def _can_learn(self, name: str) -> bool:
        return name in self._stops or self._learnable(self._tokenizer.convert_tokens_to_ids(name))

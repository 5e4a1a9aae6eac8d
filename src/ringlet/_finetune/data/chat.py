"""Renders a record as the model will see it, and finds the parts to train on.

Few chat templates mark their answers. So an answer follows the very prompt that inference would give for it,
and is what the template adds to that prompt. Every piece of the record is looked for in the result.
"""

import functools
import json
import re
from os.path import commonprefix
from typing import Any, NamedTuple

from ringlet._finetune.data.mending import reasoning_of, spellings
from ringlet._finetune.data.messages import Message, turn
from ringlet._finetune.data.records import Conversation, Record, Text
from ringlet._finetune.data.rows import BadData, as_text
from ringlet._finetune.data.stopping import Stopping
from ringlet._finetune.data.template import ANSWER, Template, Unfit

# A long chat is rendered about this many messages at a time, or its cost would grow as the square.
_WINDOW = 4
# A prompt can end inside the reasoning, or after an empty one.
_THINKING = re.compile(r"<think>(\s*)\Z")
_NOT_THINKING = re.compile(r"(</think>|<channel\|>)\s*\Z")
# A word that starts with a slash may be a command to the template, such as /no_think.
_WORD = re.compile(r"(?<![/\w])\w+")
_TEMPLATED = "taken as they are, being in the chat template already"
_PARTS = {"system": "the system message", "user": "the user's message", "tool": "the tool's result"}


class Passage(NamedTuple):
    text: str
    # The ranges of characters to train on.
    spans: list[tuple[int, int]]
    # A template writes the special tokens itself. Other text needs the tokenizer's.
    templated: bool


class Renderer:
    """Gives a tokenizer that has no chat template a plain one, if a conversation needs it."""

    def __init__(self, tokenizer: Any, stopping: Stopping, max_length: int, merge_ends: bool = True) -> None:
        self._tokenizer, self._stopping, self._max_length = tokenizer, stopping, max_length
        self._merge_ends, self.had_template = merge_ends, bool(tokenizer.chat_template)

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self._tokenizer)

    def passages(self, record: Record) -> tuple[list[Passage], list[str]]:
        """With remarks on what was changed. Raises `BadData`.

        There is none if there is nothing to learn, and there are several if the template rewrites earlier
        turns. They end soon after the first prompt that fills `max_length`.
        """
        if isinstance(record, Text):
            return [self._raw("", record.text)] if record.text.strip() else [], []
        if not record.answers:
            return [], []
        if len(record.messages) == 2 and not record.tools and len(record.messages[1]) == 2:
            prompt, completion = (message["content"] for message in record.messages)
            if self.had_template and self._is_templated(prompt):
                return [self._raw(prompt, completion)], [_TEMPLATED]
            if record.bare and not self.had_template:
                return [self._raw(prompt, completion)], []
        faults = []
        for chat, remarks in spellings(record):
            try:
                passages = self._walk(chat, _WINDOW)
                return passages, remarks + self._check_tools(chat, passages[-1].text)
            except Unfit as fault:
                faults.append(fault)
        if any("tool_calls" in m for m in record.messages) and not self._template.writes_calls(record):
            faults.append(Unfit("has no place for tool calls. Take a model whose template has"))
        # The last fault is the one that no change got past.
        raise BadData(f"{record.place}: the model's chat template {faults[-1]}")

    def _is_templated(self, prompt: str) -> bool:
        special, cue = self._stopping.special, self._template.cue.strip()
        first = special.match(prompt)
        marked = first and first[0] in self._template.beginning and special.search(prompt, first.end())
        return bool(marked or (cue and prompt.rstrip().endswith(cue)))

    def _raw(self, prompt: str, completion: str) -> Passage:
        stopping, closing = self._stopping, self._template.closing if self.had_template else ""
        closer, stripped = stopping.special.search(closing), stopping.stripped(completion)
        if closer and stripped.rstrip().endswith(closer[0]):
            completion = self._ended(completion)
        elif stripped == completion and self.had_template and prompt:
            completion = self._ended(completion + closing)
        elif stripped == completion:
            completion += stopping.end
        return Passage(prompt + completion, [(len(prompt), len(prompt + completion))], False)

    def _ended(self, answer: str, calls: bool = False) -> str:
        opening = self._template.opening_of_result if calls else self._template.opening
        return self._stopping.ended(answer, self._template.closing, opening)

    def _walk(self, chat: Conversation, window: int | None) -> list[Passage]:
        passages: list[Passage] = []
        # With `start` above 0, earlier turns are left out: `known` stands for `skip` characters of a prompt.
        start, known, skip, measure_at = 0, "", 0, 4 * self._max_length
        for index in chat.answers:
            prompt, answer = self._exchange(chat, start, index)
            prompt = known + prompt[skip:]
            # Qwen3's template, for one, drops the reasoning of all answers but the last.
            continued = passages and prompt.startswith(before := self._in_history(passages[-1].text))
            spans = [(at, min(end, len(before))) for at, end in passages.pop().spans] if continued else []
            passages.append(Passage(prompt + answer, [*spans, (len(prompt), len(prompt + answer))], True))
            if len(prompt) >= measure_at:
                length = len(self._tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"])
                if length > self._max_length:
                    break
                measure_at = int(1.1 * len(prompt) * self._max_length / length)
            if window and continued and len(passages) == 1 and start + window < index < chat.answers[-1]:
                asked = (i for i in range(start, index) if chat.messages[i]["role"] == "user")
                start = max(asked, default=start)
                known = self._in_history(passages[-1].text)
                skip = len(self._in_history("".join(self._exchange(chat, start, index))))
        if start and (len(passages) > 1 or passages[0].text != "".join(self._exchange(chat, 0, index))):
            return self._walk(chat, None)
        return passages

    def _in_history(self, text: str) -> str:
        """`text` without an end token that comes only at the end of the whole chat, as in Phi's templates."""
        return text.removesuffix(self._stopping.end) if text.endswith(self._closed_twice or ANSWER) else text

    @functools.cached_property
    def _closed_twice(self) -> str | None:
        ending, opening = self._ended(self._template.closing), self._template.opening
        first = ending.removesuffix(self._stopping.end)
        once = not first.strip() or not opening.startswith(first) or opening.startswith(ending)
        return None if once or not self._merge_ends else ending

    def _exchange(self, chat: Conversation, start: int, index: int) -> tuple[str, str]:
        """The prompt for one answer, and the answer. Messages before `start` are left out. Raises `Unfit`."""
        system = [message for message in chat.messages[: min(start, 1)] if message["role"] == "system"]
        *before, message = system + [self._cleaned(m) for m in chat.messages[start : index + 1]]
        prompt = self._template.render(chat, before, generate=True)
        unseen = max((i + 1 for i, m in enumerate(before) if m["role"] == "assistant"), default=0)
        for said in [m for m in before[:unseen] if m["role"] == "system"] + before[unseen:]:
            if not _holds(prompt, said["content"]):
                raise Unfit(f"leaves out {_PARTS[said['role']]}")

        thought, plain = reasoning_of(message)
        text, opened = self._template.render(chat, [*before, message]), _THINKING.search(prompt)
        answer = text[len(prompt) :]
        if thought and _NOT_THINKING.search(prompt):
            raise Unfit("leaves out the reasoning, as its prompt turns thinking off")
        if not (text.startswith(prompt) and _holds(answer, thought)) or (opened and "</think>" not in answer):
            answer = self._composed(chat, before, message, prompt)
        if not _holds(answer, plain["content"]):
            raise Unfit("leaves out the answer's text" + " beside a tool call" * ("tool_calls" in message))
        for call in message.get("tool_calls", ()):
            _check_call(answer, **call["function"])
        return prompt, self._ended(answer, "tool_calls" in message)

    def _composed(self, chat: Conversation, before: list[Message], message: Message, prompt: str) -> str:
        """For a template such as R1's, whose finished turns do not start with its own prompt."""
        thought, plain = reasoning_of(message)
        text = self._template.render(chat, [*before, plain])
        stand_in = self._template.render(chat, [*before, turn("assistant", ANSWER)])
        answer = text[len(commonprefix([text, stand_in])) :]  # noqa: RUF071
        if opened := _THINKING.search(prompt):
            return f"{thought}{opened[1]}</think>{opened[1] * 2}{answer}"
        if "reasoning_content" in message:
            raise Unfit("leaves out the reasoning")
        return f"<think>\n{thought}\n</think>\n\n{answer}" if thought else answer

    def _cleaned(self, message: Message) -> Message:
        """Without the first or last token that the template adds too."""
        text = message["content"]
        if message["role"] == "assistant":
            return message | {"content": self._stopping.stripped(text)}
        return message | {"content": text.removeprefix(self._tokenizer.bos_token or "")}

    def _check_tools(self, chat: Conversation, text: str) -> list[str]:
        if not chat.tools or self._template.lists_tools(chat):
            return []
        if all(_holds(text, as_text(tool.get("function", tool))) for tool in chat.tools):
            return []  # The system message lists them.
        if not self._template.writes_calls(chat):
            raise Unfit("has no place for tools. Take a model that has, or give --columns ignore=tools")
        return ["trained without the list of tools, which this template never shows to the model"]


def _check_call(answer: str, name: str, arguments: Any) -> None:
    if name not in answer:
        raise Unfit("leaves out a tool call")
    # Neither Python's spelling of an object, nor JSON within JSON.
    wrong = json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, str) else repr(arguments)
    spoilt = '"' in as_text(arguments) and wrong in answer
    values = arguments.values() if isinstance(arguments, dict) else [arguments]
    if spoilt or not all(_holds(answer, value) for value in values if isinstance(value, str)):
        raise Unfit("does not write the arguments of the tool call as they are")


def _holds(text: str, piece: str) -> bool:
    """Templates trim and quote what they are given, so it is enough that the words are there, in order."""
    if piece.strip() in text:
        return True
    at = 0
    for word in _WORD.findall(piece):
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return True

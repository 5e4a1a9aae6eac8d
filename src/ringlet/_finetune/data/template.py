"""The model's chat template, and what it is seen to write around a plain answer."""

import contextlib
import datetime
import functools
import re
from dataclasses import replace
from typing import Any

import jinja2

from ringlet._finetune.data.messages import Message, turn
from ringlet._finetune.data.records import Conversation

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Stand-ins for the text of a message, from Unicode's private area.
QUESTION, ANSWER = "\ue000", "\ue001"
_TODAY = datetime.datetime(2025, 1, 1)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_NO_CHAT = Conversation("", [], [])
_CALL = {"id": "c00000000", "type": "function", "function": {"name": ANSWER, "arguments": {}}}


class Unfit(Exception):
    """The template fails on a conversation, or loses a part of it. The text continues "the template"."""


class Template:
    """Gives a tokenizer that has no chat template a plain one."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._in_parts = tokenizer, False
        if not tokenizer.chat_template:
            begins = tokenizer.bos_token_id in tokenizer("a")["input_ids"][:1]
            tokenizer.chat_template = "{{ bos_token }}" * begins + PLAIN_TEMPLATE
        question, answer = turn("user", QUESTION), turn("assistant", ANSWER)
        # The templates of some models that also see images take a message only as a list of parts.
        if QUESTION not in self._try([question]):
            self._in_parts = True
            self._in_parts = QUESTION in self._try([question])
        # Before a user's message, and between it and the answer.
        self.beginning, _, self.cue = self._try([question], generate=True).partition(QUESTION)
        # After the last answer, and then before the next turn.
        self.closing = self._try([question, answer]).partition(ANSWER)[2]
        self.opening = self._try([question, answer, question]).partition(ANSWER)[2]
        called = turn("assistant", "") | {"tool_calls": [_CALL]}
        result = turn("tool", QUESTION) | {"tool_call_id": _CALL["id"], "name": "f"}
        before, after = self._try([question, called]), self._try([question, called, result])
        self.opening_of_result = after[len(before) :] if after.startswith(before) else ""

    def render(self, chat: Conversation, messages: list[Message], generate: bool = False) -> str:
        """`messages` with the tools and settings of `chat`. Raises `Unfit`."""
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(map(self._spelt, messages)),
                tools=chat.tools,
                tokenize=False,
                add_generation_prompt=generate,
                chat_template=_undated(self._tokenizer.get_chat_template(tools=chat.tools)),
                **chat.template_kwargs,
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise Unfit(f"refuses it: {error}") from None
        return text

    def lists_tools(self, chat: Conversation) -> bool:
        question = [turn("user", QUESTION)]
        return self.render(chat, question, True) != self._try(question, True, replace(chat, tools=None))

    def writes_calls(self, chat: Conversation) -> bool:
        calls = ([_CALL], [_CALL | {"function": {"name": ANSWER, "arguments": "{}"}}])
        tries = ([turn("user", QUESTION), turn("assistant", "") | {"tool_calls": call}] for call in calls)
        return any(ANSWER in self._try(messages, chat=chat) for messages in tries)

    def _spelt(self, message: Message) -> Message:
        if thought := message.get("reasoning_content"):  # Each template knows one of these names.
            message = message | {"reasoning": thought, "thinking": thought}
        parts = [{"type": "text", "text": message["content"]}]
        return message | {"content": parts} if self._in_parts else message

    def _try(self, messages: list[Message], generate: bool = False, chat: Conversation = _NO_CHAT) -> str:
        with contextlib.suppress(Unfit):
            return self.render(chat, messages, generate)
        return ""


@functools.cache
def _undated(template: str) -> str:
    """Some templates write today's date, and a run must have the same tokens when it resumes tomorrow."""
    return _CLOCK.sub(lambda call: repr(_TODAY.strftime(call[2])), template)

"""Chat templates differ in how they want a conversation. These are the ways to write it again for one."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from ringlet._finetune.data.messages import Message
from ringlet._finetune.data.records import Conversation
from ringlet._finetune.data.rows import as_text

_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>\n*(.*)", re.DOTALL)


def reasoning_of(message: Message) -> tuple[str, Message]:
    """The reasoning, whether it is in a field or between <think> tags, and the message without it."""
    rest = {name: value for name, value in message.items() if name != "reasoning_content"}
    if found := "</think>" in message["content"] and _THOUGHT.match(message["content"]):
        thought = message.get("reasoning_content", "") + found[1].strip("\n")
        return thought if thought.strip() else "", rest | {"content": found[2]}
    return message.get("reasoning_content", ""), rest


def _thinking_on(chat: Conversation) -> Conversation:
    if not any(reasoning_of(chat.messages[index])[0] for index in chat.answers):
        return chat
    asked = chat.template_kwargs.keys() & {"enable_thinking", "thinking"}
    kwargs = {"enable_thinking": True, "thinking": True} | chat.template_kwargs
    return chat if asked else replace(chat, template_kwargs=kwargs)


def _reasoning_in_field(message: Message) -> Message:
    thought, rest = reasoning_of(message)
    return rest | {"reasoning_content": thought} if thought and message["role"] == "assistant" else message


def _reasoning_in_tags(message: Message) -> Message:
    thought, rest = reasoning_of(message)
    tagged = rest | {"content": f"<think>\n{thought}\n</think>\n\n{rest['content']}"}
    return tagged if "reasoning_content" in message else message


def _arguments_as_text(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": as_text(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _short_ids(message: Message) -> Message:
    """Mistral's templates take only ids of nine characters."""

    def short(name: object) -> str:
        return hashlib.sha256(str(name).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return {name: short(value) if name == "tool_call_id" else value for name, value in message.items()}


def _system_in_user_turn(chat: Conversation) -> Conversation:
    if [message["role"] for message in chat.messages[:2]] != ["system", "user"]:
        return chat
    system, user, *rest = chat.messages
    first = user | {"content": f"{system['content']}\n\n{user['content']}"}
    return replace(chat, messages=[first, *rest], answers=[index - 1 for index in chat.answers])


def _each(mend: Callable[[Message], Message]) -> Callable[[Conversation], Conversation]:
    return lambda chat: replace(chat, messages=list(map(mend, chat.messages)))


# Each with what the user must know of it.
_MENDS = (
    (_each(_arguments_as_text), ""),
    (_each(_short_ids), ""),
    (_thinking_on, "trained with enable_thinking=True, which the template needs for reasoning"),
    (_each(_reasoning_in_tags), "given <think> tags, as the template has no place for reasoning"),
    (_system_in_user_turn, "given the system message in the user's turn, as the template has no other place"),
)


def spellings(chat: Conversation) -> Iterator[tuple[Conversation, list[str]]]:
    """The conversation with ever more changes, and remarks on them. Reasoning is first tried as a field."""
    in_fields = _each(_reasoning_in_field)(chat)
    starts = [chat] if in_fields == chat else [in_fields, chat]
    yield from ((start, []) for start in starts)
    useful = [(mend, remark) for mend, remark in _MENDS if mend(chat) != chat]
    for count in range(1, len(useful) + 1):
        for chosen, mended in itertools.product(itertools.combinations(useful, count), starts):
            for mend, _ in chosen:
                mended = mend(mended)
            yield mended, [remark for _, remark in chosen if remark]

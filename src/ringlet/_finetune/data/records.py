"""What a row means: a conversation, or plain text."""

import re
from dataclasses import dataclass, field
from typing import Any

from ringlet._finetune.data.columns import Fields, Given, Layout, layout_of
from ringlet._finetune.data.messages import (
    FIELDS,
    Message,
    link_calls,
    read_messages,
    read_tools,
    truth,
    turn,
)
from ringlet._finetune.data.rows import (
    MAX_CHARACTERS,
    BadData,
    Row,
    as_text,
    by_column,
    describe,
    is_chat,
    is_empty,
    is_message,
    listed,
    parsed,
)

# A whole chat in one string, as in Anthropic's preference data.
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


@dataclass(frozen=True)
class Text:
    place: str
    text: str
    # A whole file, which is cut into as many examples as it takes.
    running: bool = False


@dataclass(frozen=True)
class Conversation:
    place: str
    messages: list[Message]
    # The indices of the messages to train on.
    answers: list[int]
    tools: list[Any] | None = None
    # It was a bare prompt and completion, which a model with no chat template takes as they are.
    bare: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    # In preference data, the worse reply to the messages before the first answer.
    rejected: list[Message] | None = None


Record = Text | Conversation


def records(
    rows: list[Row], given: Given = (), lenient: bool = False, file: str = ""
) -> tuple[list[Record], list[str]]:
    """The records of one file, and notes on them. Raises `BadData`.

    If `lenient`, an absent value is an empty one. `file` goes before the place of each record.
    """
    table = [by_column(row) for row in rows]
    layout = layout_of(table, given)
    required, found = layout.required, list[Record]()
    for row, fields in zip(rows, table, strict=True):
        try:
            if not lenient:
                _require(required, fields)
            found.append(_record(file + row.place, fields, layout))
        except (ValueError, RecursionError) as error:
            raise BadData(f"{row.place}: {error}") from None
    chats = (record.messages for record in found if isinstance(record, Conversation))
    unknown = sorted({name for chat in chats for m in chat if m["role"] != "tool" for name in m} - FIELDS)
    notes = [str(layout), f"Messages also have {listed(unknown)}, which only a chat template may use"]
    return found, notes if unknown else notes[:1]


def _require(columns: list[str], fields: Fields) -> None:
    for name in columns:
        if name not in fields:
            raise ValueError(f"it has {listed(fields) or 'nothing'}, and lacks `{name}`, which others have")
        if fields[name] is None:
            raise ValueError(f"`{name}` must be text, not null")


def _record(place: str, fields: Fields, layout: Layout) -> Record:
    columns = layout.columns
    values = {role: fields[name] for role, name in columns.items() if not is_empty(fields.get(name))}
    if "text" in columns:
        return Text(place, _checked(f"`{columns['text']}`", _text(columns["text"], values.get("text"))))

    def chat(role: str) -> list[Message]:
        return read_messages(columns[role], values[role]) if role in values else []

    def side(role: str, speaker: str) -> list[Message]:
        return _side(speaker, columns[role], fields.get(columns[role]), whole=role in ("chosen", "rejected"))

    given = chat("history") + (side("prompt", "user") if "prompt" in columns else chat("messages"))
    taught, rejected = [], None
    if "completion" in columns:
        taught = side("completion", "assistant")
    elif "chosen" in columns:
        before, taught = _last_reply(side("chosen", "assistant"))
        rejected = _last_reply(side("rejected", "assistant"))[1] if "rejected" in values else None
        given = _joined(given, before)
    messages = given + taught
    start = len(given) if columns.keys() & {"completion", "chosen"} else len(chat("history"))

    asking = next((message for message in reversed(given) if message["role"] == "user"), None)
    for name in layout.context:
        if asking and not is_empty(extra := fields.get(name)):
            asking["content"] += f"\n\n{as_text(extra)}"
    if "reasoning" in values and messages and as_text(values["reasoning"]) not in messages[-1]["content"]:
        messages[-1].setdefault("reasoning_content", as_text(values["reasoning"]))
    if system := _text(columns.get("system", ""), values.get("system")):
        if not messages or messages[0]["role"] != "system":
            messages, start = [turn("system", system), *messages], start + 1
        elif system.strip() not in messages[0]["content"]:
            messages[0]["content"] = f"{system}\n\n{messages[0]['content']}"
    tools = read_tools(columns["tools"], values["tools"]) if "tools" in values else []
    link_calls(messages, tools)
    _checked("it", "".join(as_text(value) for message in messages for value in message.values()))
    _checked("it", as_text(tools))

    if not isinstance(kwargs := parsed(values.get("chat_template_kwargs", {})), dict):
        raise ValueError(f"`{columns['chat_template_kwargs']}` must be an object, not {describe(kwargs)}")
    good = truth(f"`{columns['label']}`", values["label"]) if "label" in values else True
    prompted = next(
        (i + 1 for i, message in enumerate(messages) if message["content"].strip()), len(messages)
    )
    answers = [index for index in range(max(prompted, start), len(messages)) if _teaches(messages[index])]
    bare = (
        (columns.get("prompt"), columns.get("completion")) == ("prompt", "completion")
        and [message["content"] for message in messages] == [values.get("prompt"), values.get("completion")]
        and not values.keys() & {"reasoning", "tools"}
    )
    return Conversation(place, messages, answers * good, tools or None, bare, kwargs, rejected)


def _side(speaker: str, column: str, value: Any, whole: bool) -> list[Message]:
    """The messages of a prompt or an answer. If `whole`, it may be a whole chat in one string."""
    if is_message(value) or is_chat(value):
        return read_messages(column, value if isinstance(value, list) else [value])
    if is_chat(parsed(value)):
        return read_messages(column, value)
    if whole and isinstance(value, str) and value.startswith("\n\nHuman:"):
        parts = _SPEAKER.split(value)[1:]
        return read_messages(column, list(map(turn, parts[::2], parts[1::2])))
    if column == "answers":  # Any one of them is right. SQuAD also says where each starts.
        choices = parsed(value)
        choices = choices.get("text") if isinstance(choices, dict) else choices
        if isinstance(choices, list) and all(isinstance(choice, str) for choice in choices):
            value = next(iter(choices), "")
    return [turn(speaker, value if speaker == "assistant" else _text(column, value))]


def _last_reply(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    start = max((i + 1 for i, message in enumerate(messages) if message["role"] == "user"), default=0)
    return messages[:start], messages[start:]


def _joined(prompt: list[Message], before: list[Message]) -> list[Message]:
    """A chosen answer may come with its whole chat, which then repeats the prompt."""
    said = [message["content"].strip() for message in before]
    repeated = (index for index, message in enumerate(prompt) if message["content"].strip() in said)
    return prompt[: next(repeated, len(prompt))] + before


def _teaches(message: Message) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(says_something) and message.get("weight") != 0


def _text(column: str, value: object) -> str:
    if isinstance(value, dict | list | bytes):
        raise ValueError(f"`{column}` must be text, not {describe(value)}")
    return as_text(value)


def _checked(label: str, text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{label} has more than the limit of {MAX_CHARACTERS:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{label} has half of a character, {text[error.start]!a}") from None
    return text

"""What a row means: a conversation, or plain text."""

from dataclasses import dataclass, field
from typing import Any

from ringlet._finetune.data import messages as chats
from ringlet._finetune.data import rows
from ringlet._finetune.data.columns import CORE, Fields, Given, Layout, layout_of, option
from ringlet._finetune.data.messages import Message, read_messages, turn
from ringlet._finetune.data.rows import BadData, Row, as_text, describe, is_chat, is_empty, listed, parsed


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


def records(table: list[Row], given: Given, lenient: bool, file: str) -> tuple[list[Record], list[str]]:
    """The records of one file, and notes on them. Raises `BadData`.

    If `lenient`, an absent value is an empty one. `file` goes before the place of each record.
    """
    named = list(map(_by_column, table))
    layout, found = layout_of(named, given), list[Record]()
    required = [] if lenient else [name for role, name in layout.columns.items() if role in CORE]
    for row, fields in zip(table, named, strict=True):
        try:
            if lacking := [name for name in required if fields.get(name) is None]:
                has = listed(name for name in fields if name not in lacking) or "nothing"
                raise ValueError(f"it has {has}, and lacks a value for {listed(lacking)}")
            found.append(_record(file + row.place, fields, layout))
        except (ValueError, RecursionError) as error:
            raise BadData(f"{row.place}: {error}") from None
    if {*layout.columns} <= {"chosen", "rejected"} and not any(getattr(r, "answers", ()) for r in found):
        plain = option([("text" if role == "chosen" else "ignore", n) for role, n in layout.columns.items()])
        raise BadData(f"no row has a prompt. Add a column `prompt`, or to train on plain text give {plain}")
    said = (m for record in found if isinstance(record, Conversation) for m in record.messages)
    unknown = sorted({name for m in said if m["role"] != "tool" for name in m} - chats.FIELDS)
    notes = [str(layout), f"Messages also have {listed(unknown)}, which only a chat template may use"]
    return found, notes if unknown else notes[:1]


def _by_column(row: Row) -> Fields:
    value = {"messages": row.value} if is_chat(row.value) else row.value
    if not isinstance(value, dict):
        raise BadData(f"{row.place}: expected an object with named fields, found {describe(value)}")
    fields = {rows.column_name(str(name)): cell for name, cell in value.items()}
    if len(fields) < len(value):
        raise BadData(f"{row.place}: two of its columns differ only in case or spaces: {listed(value)}")
    if isinstance(request := fields.get("input"), dict) and "messages" in request:  # OpenAI's preferences.
        fields |= fields.pop("input")
    return fields


def _record(place: str, fields: Fields, layout: Layout) -> Record:
    columns = layout.columns
    values = {role: fields[name] for role, name in columns.items() if not is_empty(fields.get(name))}
    if "text" in columns:
        return Text(place, _checked(f"`{columns['text']}`", _text(columns["text"], values.get("text"))))

    def chat(role: str) -> list[Message]:
        return read_messages(columns[role], values[role]) if role in values else []

    def side(role: str, speaker: str) -> list[Message]:
        value = fields.get(columns[role])
        if "chosen" in columns and isinstance(value, str) and value.lstrip().startswith("Human: "):
            return read_messages(columns[role], value)
        return _side(speaker, columns[role], value, "tools" in values)

    history = chat("history")
    given = history + (side("prompt", "user") if "prompt" in columns else chat("messages"))
    taught, rejected = [], None
    if "completion" in columns:
        taught = side("completion", "assistant")
    elif "chosen" in columns:
        before, taught = _last_reply(side("chosen", "assistant"))
        rejected = _last_reply(side("rejected", "assistant"))[1] if "rejected" in values else None
        given = _joined(given, before)
    messages = given + taught
    start = len(given) if columns.keys() & {"completion", "chosen"} else len(history)

    asking = next((message for message in given[len(history) :] if message["role"] == "user"), None)
    for name in layout.context:
        if asking and not is_empty(extra := fields.get(name)):
            letter = f"{name.upper()}. " * (len(name) == 1 and len(layout.context) > 2)  # Of a choice.
            asking["content"] += f"\n\n{letter}{as_text(extra)}"
    if "reasoning" in values and messages and as_text(values["reasoning"]) not in messages[-1]["content"]:
        messages[-1].setdefault("reasoning_content", as_text(values["reasoning"]))
    if "system" in values:
        said = values["system"] if isinstance(values["system"], dict) else {"content": values["system"]}
        system = read_messages("system", [said | {"role": "system"}])[0]["content"].removeprefix("SYSTEM: ")
        if not messages or messages[0]["role"] != "system":
            messages, start = [turn("system", system), *messages], start + 1
        elif system.strip() not in messages[0]["content"]:
            messages[0]["content"] = f"{system}\n\n{messages[0]['content']}"
    tools = chats.read_tools(columns["tools"], values["tools"]) if "tools" in values else []
    chats.link_calls(messages, tools)
    if messages and not any("tool_calls" in message for message in messages):
        # Hermes' chats write their calls as text, and their system message lists the tools already.
        tools = [tool for tool in tools if as_text(tool.get("function", tool)) not in messages[0]["content"]]
    _checked("it", "".join(map(as_text, [tools, *(value for m in messages for value in m.values())])))

    if not isinstance(kwargs := parsed(values.get("chat_template_kwargs", {})), dict):
        raise ValueError(f"`{columns['chat_template_kwargs']}` must be an object, not {describe(kwargs)}")
    good = chats.truth(f"`{columns['label']}`", values["label"]) if "label" in values else True
    prompted = next((i + 1 for i, m in enumerate(messages) if m["content"].strip()), len(messages))
    answers = [index for index in range(max(prompted, start), len(messages)) if _teaches(messages[index])]
    bare = (
        (columns.get("prompt"), columns.get("completion")) == ("prompt", "completion")
        and [message["content"] for message in messages] == [values.get("prompt"), values.get("completion")]
        and not values.keys() & {"reasoning", "tools"}
    )
    return Conversation(place, messages, answers * good, tools or None, bare, kwargs, rejected)


def _side(speaker: str, column: str, value: Any, has_tools: bool) -> list[Message]:
    """The messages of a prompt or an answer."""
    held = parsed(value)
    if is_chat(held) or rows.is_message(value):
        return read_messages(column, [value] if isinstance(value, dict) else held)
    items = held if isinstance(held, list) else [held]
    if has_tools and items and all(isinstance(i, dict) and i.keys() == {"name", "arguments"} for i in items):
        return read_messages(column, [{"role": speaker, "tool_calls": items}])
    if column == "answers":  # Any one of them is right. SQuAD also says where each starts.
        texts = [item.get("text") if isinstance(item, dict) else item for item in items]
        choices = texts[0] if isinstance(held, dict) else texts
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
    if len(text) > rows.MAX_CHARACTERS:
        raise ValueError(f"{label} has more than the limit of {rows.MAX_CHARACTERS:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{label} has half of a character, {text[error.start]!a}") from None
    return text

"""Messages and tools, from the ways in which data sets write them to the one that chat templates take."""

import re
from typing import Any

from ringlet._finetune.data import rows
from ringlet._finetune.data.rows import as_text, describe, is_empty, is_message, parsed, without_nulls
from ringlet._text import printable

MAX_MESSAGES = 1000

_NAMES = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt model bot chatbot ai",
    "call": "function_call tool_call",
    "tool": "tool observation function ipython function_response tool_response",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
# A whole chat in one string, as Anthropic's preference data and Glaive's tool calls have it.
_TRANSCRIPT = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant|USER|ASSISTANT|FUNCTION RESPONSE): ?")
_EXCHANGES = ({"human", "assistant"}, {"user", "assistant"}, {"input", "output"}, {"prompt", "response"})
# A message is not trained on if one of the first is false, or one of the second is true.
_MARKS = ("weight", "loss", "loss_weight", "loss_mask", "train", "training", "trainable")
_MASKS = ("mask", "masked")
_TRUE, _FALSE = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")
_MEDIA = {"image", "images", "audio", "audios", "video", "videos"}
# The fields that a message has once it is read. `weight` is 0 if it is not to be trained on.
FIELDS = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "weight"}

Message = dict[str, Any]


def read_messages(column: str, value: object) -> list[Message]:
    """Raises `ValueError`."""
    if isinstance(value, str) and _TRANSCRIPT.match(value):
        parts = [part.strip().removesuffix("<|endoftext|>").rstrip() for part in _TRANSCRIPT.split(value)[1:]]
        value = [turn(name, text) for name, text in zip(parts[::2], parts[1::2], strict=True) if text]
    items = _as_list(column, value)
    if len(items) > MAX_MESSAGES:
        raise ValueError(f"it has more than the limit of {MAX_MESSAGES:,} messages")
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        if isinstance(item, str) and not is_message(item := parsed(item)):
            item = {"role": "user" if number % 2 else "assistant", "content": items[number - 1]}
        if isinstance(item, dict) and set(item) - {"system"} in _EXCHANGES:
            messages += [turn("system", item["system"])] if not is_empty(item.get("system")) else []
            keys = sorted(set(item) - {"system"}, key=("assistant", "output", "response").__contains__)
            item = [item[key] for key in keys]
        if isinstance(item, list) and len(item) == 2 and not any(map(is_message, item)):
            messages += [turn("user", item[0]), turn("assistant", item[1])]
            continue
        if results := _typed(item, "tool_result"):  # Anthropic puts them in the user's next turn.
            said = [{"content": r.get("content", ""), "tool_call_id": r.get("tool_use_id")} for r in results]
            messages += [_message(f"message {number}", {"role": "tool"} | each) for each in said]
            if len(results) == len(item["content"]):
                continue
        message = _message(f"message {number}", item)
        # ShareGPT gives each call a message of its own, after what the assistant says about it.
        if message["role"] == "call" and messages and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message | {"role": "assistant"} if message["role"] == "call" else message)
    return messages


def turn(role: str, content: object) -> Message:
    return {"role": role, "content": as_text(content)}


def read_tools(column: str, value: object) -> list[Any]:
    tools = [without_nulls(parsed(tool), but=("default", "const")) for tool in _as_list(column, value)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"`{column}` must be a list of objects, each of which describes a tool")
    for tool in (tool for tool in tools if "input_schema" in tool):  # Anthropic's name.
        tool["parameters"] = tool.pop("input_schema")
    return [
        {"type": "function", "function": {key: v for key, v in tool.items() if key != "type"}}
        if "name" in tool and "function" not in tool
        else tool
        for tool in tools
    ]


def link_calls(messages: list[Message], tools: list[Any]) -> None:
    """Give each call an id, and each result the id and the name of its call, as some templates need them."""
    waiting: dict[str, str] = {}
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            waiting = {}
        for number, call in enumerate(message.get("tool_calls", ())):
            function = call["function"]
            waiting[call.setdefault("id", f"c{index:04}{number:04}")] = function["name"]
            # JSON that was exported from Arrow still has the other tools' arguments, as nulls.
            declared = as_text([t for t in tools if f'"name": "{function["name"]}"' in as_text(t)])
            if tools and isinstance(given := function["arguments"], dict):
                for name in [name for name in given if given[name] is None and f'"{name}"' not in declared]:
                    del given[name]
        if message["role"] == "tool" and waiting:
            answered = message.setdefault("tool_call_id", next(iter(waiting)))
            message["name"] = waiting.pop(str(answered), None) or message.get("name", "")


def truth(label: str, value: object) -> bool:
    if (word := as_text(value).strip().lower()) not in _TRUE + _FALSE:
        raise ValueError(f"{label} must be true or false, or 1 or 0, not '{printable(word, 40)}'")
    return word in _TRUE


def _as_list(column: str, value: object) -> list[Any]:
    items = [] if value is not None and is_empty(value) else parsed(value)
    if not isinstance(items, list):
        raise ValueError(f"`{column}` must be a list, or the JSON of one, not {describe(items)}")
    return items


def _message(label: str, item: object) -> Message:
    if not isinstance(item, dict):
        raise ValueError(f"{label} must be an object with `role` and `content`, not {describe(item)}")
    # Templates test for a field's presence, so an empty list of calls would replace the answer.
    fields = {rows.column_name(name): value for name, value in item.items() if value is not None}
    content = _take(fields, "content", "value", "parts", "text")
    fields = {name: value for name, value in fields.items() if not is_empty(value)}
    name = _take(fields, "role", "from")
    if (role := _ROLES.get(re.sub("[- ]", "_", rows.column_name(str(name))))) is None:
        found = "no `role`" if name is None else f"the role '{printable(str(name), 40)}'"
        raise ValueError(f"{label} has {found}. The roles are system, user, assistant and tool")
    if media := fields.keys() & _MEDIA:
        raise ValueError(f"{label} has {rows.listed(media)}, and only text is trained on")

    calls = parsed(_take(fields, "tool_calls", "function_call", "function_calls")) or _typed(item, "tool_use")
    if role == "call":
        calls, content = parsed(content), ""
    if calls or role == "call":
        fields["tool_calls"] = [_call(label, c) for c in (calls if isinstance(calls, list) else [calls])]
    reasoning = as_text(_take(fields, "reasoning_content", "reasoning", "thinking"))
    if content is None and not (calls or reasoning):
        raise ValueError(f"{label} has no `content`")
    parts = content if isinstance(content, list) else None
    # A tool's result may be any list.
    if parts is not None and (role != "tool" or all('"type": "text"' in as_text(part) for part in parts)):
        content, thought = _parts(label, parts)
        reasoning += thought
    if reasoning:
        fields["reasoning_content"] = reasoning
    if role == "tool" and isinstance(content, str):  # The template adds these tags, if the model knows them.
        content = re.sub(r"(?s)\A\s*<tool_response>\n?(.*?)\n?</tool_response>\s*\Z", r"\1", content)
    marks = {mark: fields.pop(mark) for mark in _MARKS + _MASKS if mark in fields}
    unwanted = (truth(f"`{mark}` of {label}", value) == (mark in _MASKS) for mark, value in marks.items())
    if role in ("assistant", "call") and (any(unwanted) or fields.get("label") is False):
        fields["weight"] = 0
    return turn(role, content) | fields


def _typed(message: object, kind: str) -> list[Any]:
    """The parts of its content that have this type."""
    parts = message.get("content") if isinstance(message, dict) else None
    return [p for p in parts if isinstance(p, dict) and p.get("type") == kind] if type(parts) is list else []


def _take(fields: dict[str, Any], *names: str) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)


def _parts(label: str, parts: list[Any]) -> tuple[str, str]:
    """The text, and the reasoning."""
    texts: dict[str, str] = {"text": "", "thinking": ""}
    for part in parts:
        part = {"text": part} if isinstance(part, str) else without_nulls(part)
        kind = str(part.get("type", "text")) if isinstance(part, dict) else describe(part)
        slot = "text" if kind.endswith("text") else kind.replace("reasoning", "thinking")
        if kind in ("tool_use", "tool_result"):
            continue
        if slot not in texts or not isinstance(text := _take(part, kind, "text", "value", "content"), str):
            raise ValueError(f"{label} has a part that is not text, but '{printable(kind, 40)}'")
        texts[slot] += text
    return texts["text"], texts["thinking"]


def _call(label: str, item: object) -> dict[str, Any]:
    call = parsed(item)
    function = parsed(call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f"{label} has a tool call that is not a JSON object with `name` and `arguments`")
    arguments = parsed(_take(dict(function), "arguments", "parameters", "args", "input"))
    named = {"name": function["name"], "arguments": {} if is_empty(arguments) else arguments}
    return {"type": "function", "function": named} | ({"id": str(call["id"])} if call.get("id") else {})

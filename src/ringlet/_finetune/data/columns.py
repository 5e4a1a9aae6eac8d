"""Which column is what. Each is given a role, or is known to be harmless, or stops the command."""

import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from ringlet._finetune.data.rows import BadData, as_text, column_name, is_empty, listed, parsed
from ringlet._text import printable

# The names that each role usually has, the likeliest first.
_NAMES = {
    "messages": "messages conversations conversation chat",
    "prompt": "instruction prompt question query problem user human input inputs",
    "completion": "completion output response solution answer answers target targets outputs assistant",
    "chosen": "chosen chosen_response",
    "text": "text",
    "rejected": "rejected rejected_response",
    "context": "input context passage schema",
    "system": "system system_prompt system_message system_instruction",
    "history": "history",
    "reasoning": "reasoning reasoning_content thinking thought cot complex_cot rationale",
    "tools": "tools functions",
    "label": "label kto_tag correct is_correct",
    "chat_template_kwargs": "chat_template_kwargs",
}
ROLES = (*_NAMES, "ignore")
# Names that belong together, even beside a likelier name.
_PAIRS = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("source", "target"),
)
_EXTRAS = ("system", "history", "reasoning", "tools", "label", "chat_template_kwargs")
# Names of what describes a row, and is no part of it.
_METADATA = re.compile(
    r"(.*[_ .-])?(u?u?ids?|qid|idx|index|hash|sources?|src|url|category|type|topic|domain|version|model|"
    r"count|len|length|tokens|scores?_\w+|(chosen|rejected)[_-](score|rating))|(num|n|meta)_.*|unnamed: \d+|"
    r"(created|updated|generated).*|(dataset|model|file|source|task)_?(name|path)|__.*__|[#]?|no[.]?|row|"
    r"key|origin|link|dataset|split|subset|kind|tags?|lang|language|licen[cs]e|author|date|time|"
    r"timestamp|generator|title|level|difficulty|subject|file|path|parallel_tool_calls"
)
_REMARKS = ("meta", "metadata", "note", "notes", "comment", "comments", "remark", "remarks")
_MEDIA = re.compile(r"(image|img|audio|video)s?(_(url|path|file)s?)?")
# A column with longer values than this, on average, is prose whatever its name.
_LABEL_WORDS = 12
_SAMPLE = 1000

# What the user said with --columns, as pairs of a role and a name.
Given = Sequence[tuple[str, str]]
Fields = dict[str, Any]


class Layout(NamedTuple):
    """The column of each role. Several may be joined as `context`."""

    columns: dict[str, str]
    context: list[str]
    ignored: list[str]

    @property
    def required(self) -> list[str]:
        return [self.columns[role] for role in list(_NAMES)[:5] if role in self.columns]

    def __str__(self) -> str:
        roles = [*self.columns.items(), *(("context", name) for name in self.context)]
        used = ", ".join(f"{listed([name])} as {role}" for role, name in roles)
        return f"Columns: {used}" + f". Not used: {listed(self.ignored)}" * bool(self.ignored)


def parse(text: str) -> Given:
    """Of `ROLE=NAME,...`. Raises `ValueError`."""
    given: list[tuple[str, str]] = []
    for item in filter(str.strip, text.split(",")):
        role, equals, name = map(column_name, item.partition("="))
        if role not in ROLES or not equals:
            raise ValueError(
                f"--columns: '{printable(item)}' is not ROLE=NAME. The roles are {listed(ROLES)}"
            )
        if role not in ("context", "ignore") and role in dict(given):
            raise ValueError(f"--columns: only one column can be `{role}`. Give the others as `context`")
        given.append((role, name))
    return given


def are_columns(names: Iterable[str], given: Given) -> bool:
    """Whether these names are those of a row that can be trained on, such as a table's header."""
    return bool(_core(set(map(column_name, names)), given))


def advice(names: Sequence[str]) -> str:
    prompt, *_, completion = names if len(names) > 1 else [*names, "NAME", "NAME"]
    example = [("text", prompt)] if len(names) == 1 else [("prompt", prompt), ("completion", completion)]
    return (
        "Name the columns `messages`; `prompt` and `completion`; or `text`. "
        f"Or say which is which, as in {_option(example)}"
    )


def layout_of(rows: Sequence[Fields], given: Given) -> Layout:
    """Raises `BadData`."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if absent := [name for role, name in given if name not in names and role != "ignore"]:
        raise BadData(f"it has no column {listed(absent)}, which --columns names. It has {listed(names)}")
    filled = {name: [row for row in rows if not is_empty(row.get(name))][:_SAMPLE] for name in names}
    if not (columns := _core(names, given)):
        likely = [name for name in names if not _METADATA.fullmatch(name)]
        raise BadData(f"it has {listed(names) or 'no columns'}. {advice(likely)}")

    free = [name for name in names if name not in (*columns.values(), *(name for _, name in given))]
    context = [name for role, name in given if role == "context"]
    if "prompt" in columns:
        context += [name for name in _NAMES["context"].split() if name in free]
    for role in () if "text" in columns else (*_EXTRAS, *["rejected"] * ("chosen" in columns)):
        found = [name for name in _NAMES[role].split() if name in free and filled[name]]
        if role == "label":  # A class is not a verdict on the answer, though it may be 0 or 1.
            found = [n for n in found if {as_text(row[n]).lower() for row in filled[n]} <= {"true", "false"}]
        if name := dict(given).get(role) or next(iter(found), None):
            columns[role] = name
    used = [*columns.values(), *context]
    if idle := [(role, name) for role, name in given if role != "ignore" and name not in used]:
        raise BadData(f"{_option(idle)} has no meaning beside {listed(columns)}")

    left = [name for name in free if name not in used]
    if unclear := [name for name in left if _matters(name, filled[name], columns, used)]:
        raise _unclear(unclear, columns, given)
    return Layout(columns, context, [name for name in names if name not in used])


def _core(names: Collection[str], given: Given) -> dict[str, str]:
    """The columns of the first layout that fits, and that has every role of the kind that the user gave."""
    free = [name for name in names if name not in (name for _, name in given)]
    found = {role: next((n for n in usual.split() if n in free), "") for role, usual in _NAMES.items()}
    if pair := next((pair for pair in _PAIRS if set(pair) <= set(free)), None):
        found["prompt"], found["completion"] = pair
    found |= {role: name if name in names else "" for role, name in given}
    wanted = {role for role, _ in given} & set(list(_NAMES)[:5])
    layouts = ("prompt chosen", "messages chosen", "chosen", "messages", "prompt completion", "text")
    for roles in map(str.split, (*layouts, "messages completion")):
        if wanted <= set(roles) and all(found[role] for role in roles):
            return {role: found[role] for role in roles}
    return {}


def _matters(name: str, rows: list[Fields], columns: dict[str, str], used: list[str]) -> bool:
    """Whether leaving the column out could change what the rows mean. `rows` are those that fill it."""
    if not rows or name in _REMARKS:
        return False
    values = [_flat(row[name]) for row in rows]
    words = sum(len(value.split()) for value in values) / len(values)
    if _MEDIA.fullmatch(name) or ("text" in columns and name in ("category", "topic")):
        return True
    if _METADATA.fullmatch(name):
        return words > _LABEL_WORDS
    if "text" in columns:
        return any(row[name] != row.get(columns["text"]) for row in rows)

    def repeats(value: str, row: Fields) -> bool:
        """Data sets often add a part of the row, or all of it as one text."""
        parts = [part for column in used for part in _strings(parsed(row.get(column)))]
        whole = name in ("text", "prompt") and all(part in value for part in parts[-1:])
        return whole or all(any(piece in part for part in parts) for piece in _strings(parsed(row[name])))

    constant = len(rows) > 1 and words == 1 and len(set(values)) == 1
    return not (constant or all(map(repeats, values, rows)))


def _strings(value: object) -> list[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from")]
    if isinstance(value, list):
        return [text for item in value for text in _strings(item)]
    return [] if is_empty(value) else [as_text(value).strip()]


def _flat(value: object) -> str:
    return " ".join(_strings(value))


def _unclear(names: list[str], columns: dict[str, str], given: Given) -> BadData:
    leave = _option([*given, *(("ignore", name) for name in names)])
    if media := list(filter(_MEDIA.fullmatch, names)):
        return BadData(
            f"it has images, audio or video in {listed(media)}, and only text is trained on. "
            f"If the answers make sense without them, give {leave}"
        )
    role = next((role for role in ("completion", "label") if names[0] in _NAMES[role].split()), "context")
    wanted = [(role, names[0]), *(("context" if role == "context" else "ignore", name) for name in names[1:])]
    if "text" in columns:
        role = "completion"
        wanted = [("prompt", columns["text"]), (role, names[0]), *(("ignore", name) for name in names[1:])]
    elif role in columns:
        wanted.append(("ignore", columns[role]))
    kept = [(role, name) for role, name in given if name not in (name for _, name in wanted)]
    use = f"To use as {role}, give {_option([*kept, *wanted])}"
    return BadData(
        f"{listed(names)} could change what the rows mean, beside {listed(columns.values())}. {use}. "
        f"To leave out, give {leave}. The roles are {', '.join(ROLES)}"
    )


def _option(given: Given) -> str:
    return f"--columns {printable(shlex.quote(','.join(map('='.join, given))), 1000)}"

"""Which column is what. Each is given a role, or is known to be harmless, or stops the command."""

import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from ringlet._finetune.data.rows import BadData, as_text, column_name, is_empty, listed, parsed
from ringlet._text import printable

# The names that each role usually has, the likeliest first.
_NAMES = {
    "messages": "messages conversations conversation chat contents",
    "prompt": "instruction prompt question query problem user human input inputs",
    "completion": "completion output response solution answer answers target targets outputs assistant",
    "chosen": "chosen chosen_response preferred_output",
    "text": "text",
    "rejected": "rejected rejected_response non_preferred_output",
    "context": "input context passage schema",
    "system": "system system_prompt system_message system_instruction systeminstruction",
    "history": "history",
    "reasoning": "reasoning reasoning_content thinking thought cot complex_cot rationale",
    "tools": "tools functions",
    "label": "label kto_tag correct is_correct",
    "chat_template_kwargs": "chat_template_kwargs",
}
ROLES = (*_NAMES, "ignore")
ANY_NAME = set(" ".join(_NAMES.values()).split())
# The roles that make a row trainable, in order of preference. Every row must have its layout's.
_LAYOUTS = "prompt chosen, messages chosen, chosen, messages, prompt completion, text, messages completion"
CORE = ("messages", "prompt", "completion", "chosen", "text")
# Names that belong together, even beside a likelier name.
_PAIRS = "prompt completion, instruction output, instruction response, source target, src tgt"
_EXTRAS = ("system", "history", "reasoning", "tools", "label", "chat_template_kwargs")
# Names of what describes a row, and is no part of it.
_METADATA = re.compile(
    r"(.*[_ .-])?(u?u?ids?|qid|idx|index|hash|sources?|src|url|category|type|topic|domain|version|model|"
    r"count|len|length|tokens)|(scores?|rating)_(chosen|rejected)|(chosen|rejected)[_-](score|rating)|"
    r"(num|n|meta)_.*|unnamed: \d+|(created|updated|generated).*|__.*__|[#]?|no[.]?|row|key|origin|link|"
    r"(dataset|model|file|source|task)_?(name|path)|dataset|split|subset|kind|tags?|lang|language(_code)?|"
    r"licen[cs]e|author|date|time|timestamp|generator|title|level|difficulty|subject|subcategory|file|path|"
    r"views|parallel_tool_calls|schemaversion"
)
# These are often metadata, but they are the input if the prompt is one that most rows share.
_SUBJECTS = re.compile("source|src|title|topic|subject|category|lang|language")
_REMARKS = ("meta", "metadata", "note", "notes", "comment", "comments", "remark", "remarks")
_MEDIA = re.compile(r"(image|img|audio|video)s?(_(url|path|file)s?)?")
_MEDIA_FILE = re.compile(r"\S+\.(jpe?g|png|webp|gif|wav|mp3|flac|mp4)", re.IGNORECASE)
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


def advice(names: Sequence[str], lists: Collection[str] = ()) -> str:
    """`lists` are the columns that hold lists."""
    if "role" in names:
        return "Each row seems to be one message. Put those of a conversation in one list, named `messages`"
    if "completions" in lists:  # As UltraFeedback's, which are scored.
        return "Each row has several answers. Keep only its prompt, the best as `chosen` and a `rejected` one"
    if len(names) == 1:
        example = [("messages" if lists else "text", names[0])]
    else:  # A guess at the roles could be followed without thought, so only a pair of names gets one.
        pair = sorted(names, key=lambda name: name != "question") if len(names) == 2 else ["NAME", "NAME"]
        example = list(zip(("prompt", "completion"), pair, strict=True))
    return (
        "Name the columns `messages`; `prompt` and `completion`; or `text`. "
        f"Or say which is which, as in {option(example)}"
    )


def layout_of(rows: Sequence[Fields], given: Given) -> Layout:
    """Raises `BadData`."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if absent := [name for role, name in given if name not in names and role != "ignore"]:
        raise BadData(f"it has no column {listed(absent)}, which --columns names. It has {listed(names)}")
    filled = {name: [row for row in rows if not is_empty(row.get(name))][:_SAMPLE] for name in names}
    if not (columns := _core(names, given)) or ("role" in names and "text" in columns and not given):
        likely = [name for name in names if not _METADATA.fullmatch(name)]
        lists = [name for name in likely if isinstance(rows[0].get(name), list)]
        raise BadData(f"it has {listed(names) or 'no columns'}. {advice(likely, lists)}")

    free = [name for name in names if name not in (*columns.values(), *(name for _, name in given))]
    context = [name for role, name in given if role == "context"]
    if "prompt" in columns:
        context += [name for name in _NAMES["context"].split() if name in free]
    for role in () if "text" in columns else (*_EXTRAS, *["rejected"] * ("chosen" in columns)):
        found = (name for name in _NAMES[role].split() if name in free and _suits(role, name, filled[name]))
        if name := dict(given).get(role) or next(found, None):
            columns[role] = name
    used = [*columns.values(), *context]
    if idle := [(role, name) for role, name in given if role != "ignore" and name not in used]:
        raise BadData(f"{option(idle)} has no meaning beside {listed(columns)}")

    left = [name for name in free if name not in used]
    if unclear := [name for name in left if _matters(name, filled[name], columns, used)]:
        raise _unclear(unclear, [name for name in unclear if _is_media(name, filled[name])], columns, given)
    return Layout(columns, context, [name for name in names if name not in used])


def _core(names: Collection[str], given: Given) -> dict[str, str]:
    """The columns of the first layout that fits, and that has every role of the kind that the user gave."""
    free = [name for name in names if name not in (name for _, name in given)]
    found = {role: next((n for n in usual.split() if n in free), "") for role, usual in _NAMES.items()}
    if pair := next((pair for pair in map(str.split, _PAIRS.split(",")) if set(pair) <= set(free)), None):
        found["prompt"], found["completion"] = pair
    found |= {role: name if name in names else "" for role, name in given}
    wanted = {role for role, _ in given if role in CORE}
    for roles in map(str.split, _LAYOUTS.split(",")):
        if wanted <= set(roles) and all(found[role] for role in roles):
            return {role: found[role] for role in roles}
    return {}


def _suits(role: str, name: str, rows: list[Fields]) -> bool:
    """A class is no verdict on the answer, though it may be 0 or 1, and a switch is not reasoning."""
    values = {as_text(row[name]).lower() for row in rows}
    if role == "label":
        return bool(values) and values <= {"true", "false"}
    return not values <= ({"true", "false", "on", "off", "yes", "no"} if role == "reasoning" else set())


def _is_media(name: str, rows: list[Fields]) -> bool:
    return bool(_MEDIA.fullmatch(name)) or all(_MEDIA_FILE.fullmatch(as_text(row[name])) for row in rows)


def _matters(name: str, rows: list[Fields], columns: dict[str, str], used: list[str]) -> bool:
    """Whether leaving the column out could change what the rows mean. `rows` are those that fill it."""
    if not rows or name in _REMARKS:
        return False
    values = [" ".join(_strings(row[name])) for row in rows]
    words = sum(len(value.split()) for value in values) / len(values)
    if _is_media(name, rows) or name in ("label", *("category", "topic") * ("text" in columns)):
        return True
    if _METADATA.fullmatch(name):
        asked = {as_text([row.get(n) for n in used if n != columns.get("completion")]) for row in rows}
        tells_apart = _SUBJECTS.fullmatch(name) and len(asked) <= len(set(values)) / 2
        return words > _LABEL_WORDS or bool(tells_apart)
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


def _unclear(names: list[str], media: list[str], columns: dict[str, str], given: Given) -> BadData:
    leave = option([*given, *(("ignore", name) for name in names)])
    if media:
        return BadData(
            f"it has images, audio or video in {listed(media)}, and only text is trained on. "
            f"If the answers make sense without them, give {leave}"
        )
    role = next((role for role in ("completion", "label") if names[0] in _NAMES[role].split()), "context")
    role = "completion" if "text" in columns else role
    wanted = [(role, names[0]), *(("context" if role == "context" else "ignore", name) for name in names[1:])]
    wanted += [(new, columns[old]) for old, new in (("text", "prompt"), (role, "ignore")) if old in columns]
    kept = [(role, name) for role, name in given if name not in (name for _, name in wanted)]
    return BadData(
        f"{listed(names)} could change what the rows mean, beside {listed(columns.values())}. "
        f"To use as {role}, give {option([*kept, *wanted])}. To leave out, give {leave}. "
        f"The roles are {', '.join(ROLES)}"
    )


def option(given: Given) -> str:
    return f"--columns {printable(shlex.quote(','.join(map('='.join, given))), 1000)}"

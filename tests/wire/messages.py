"""Captures of every message, code and binary layout. They are found in the source, so none is forgotten."""

import enum
import importlib
import re
import struct
from pathlib import Path

import msgspec
from msgspec import inspect

import ringlet
from ringlet._wire import Packed

# Modules whose codes and layouts never leave the process, or go only to disk.
NOT_SENT = ("ringlet._kernels", "ringlet._collectives.plan", "ringlet._state.checkpoint")


def modules():
    root = Path(ringlet.__file__).parent
    for path in sorted(root.rglob("*.py")):
        name = ".".join(["ringlet", *path.relative_to(root).with_suffix("").parts]).removesuffix(".__init__")
        # The search spares importing frameworks.
        defines = re.search(r"\b(Packed|Struct|IntEnum|IntFlag)\b|, tag=\d+\):", path.read_text())
        if defines and not name.startswith(NOT_SENT):
            yield importlib.import_module(name)


def label(module, name):
    if module == "ringlet":  # A public class names the package, wherever it is defined.
        module = next(m.__name__ for m in modules() if f"class {name}(" in Path(m.__file__).read_text())
    return f"{module.split('.')[1].lstrip('_')}.{name.lstrip('_')}"


def classes():
    for module in modules():
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__ == module.__name__:
                yield value


def structs():
    """Each message type by its label: all that are `Packed` or in `_network`, and all that those contain."""
    found = {}

    def visit(kind):
        if isinstance(kind, inspect.StructType):
            name = label(kind.cls.__module__, kind.cls.__name__)
            if name in found and found[name].cls is not kind.cls:
                name = label(kind.cls.__module__, f"{kind.cls.__module__.split('.')[-1]}.{kind.cls.__name__}")
            found[name] = kind
        for part in parts(kind):
            visit(part)

    for cls in classes():
        networked = issubclass(cls, msgspec.Struct) and cls.__module__.startswith("ringlet._network")
        if networked or (issubclass(cls, Packed) and cls is not Packed):
            visit(inspect.type_info(cls))
    return dict(sorted(found.items()))


def parts(kind):
    match kind:
        case inspect.StructType() | inspect.NamedTupleType() | inspect.DataclassType():
            return [field.type for field in kind.fields]
        case inspect.UnionType():
            return list(kind.types)
        case inspect.TupleType():
            return list(kind.item_types)
        case inspect.CollectionType():
            return [kind.item_type]
        case inspect.DictType():
            return [kind.key_type, kind.value_type]
        case inspect.Metadata():
            return [kind.type]
    return []


def shape(kind):
    """What a receiver accepts, with no Python name in it."""
    if isinstance(kind, inspect.StructType):
        return "message"
    if isinstance(kind, inspect.EnumType):
        return f"one of {sorted(member.value for member in kind.cls)}"
    if isinstance(kind, inspect.LiteralType):
        return f"one of {sorted(kind.values)}"
    word = type(kind).__name__.removesuffix("Type").lower()
    limits = [
        f"{name}={value}"
        for name in ("ge", "gt", "le", "lt", "min_length", "max_length", "pattern")
        if (value := getattr(kind, name, None)) is not None
    ]
    inner = ", ".join([*map(shape, parts(kind)), *limits])
    word = "array" if isinstance(kind, inspect.CollectionType) else word
    return f"{word}({inner})" if inner else word


def sample(kind):
    """A value with every optional part present, and the same layout as the real class."""
    inner = [sample(part) for part in parts(kind)]
    match kind:
        case inspect.StructType():
            # Past `__post_init__`, whose checks need values that fit together.
            made = msgspec.defstruct(
                "Sample",
                [(field.name, object) for field in kind.fields],
                rename={field.name: field.encode_name for field in kind.fields},
                array_like=kind.array_like,
                tag=kind.tag,
                tag_field=kind.tag_field,
            )
            return made(*inner)
        case inspect.DataclassType():
            return dict(zip([field.encode_name for field in kind.fields], inner, strict=True))
        case inspect.UnionType() | inspect.Metadata():
            return next(value for value in inner if value is not None)
        case inspect.TupleType() | inspect.NamedTupleType() | inspect.CollectionType():
            return inner
        case inspect.DictType():
            return dict([inner])
        case inspect.EnumType():
            return min(member.value for member in kind.cls)
        case inspect.LiteralType():
            return min(kind.values)
    plain = {
        "Int": 1,
        "Float": 0.5,
        "Str": "s",
        "Bytes": b"b",
        "Bool": True,
        "None": None,
        "Raw": 0,
        "Any": 0,
    }
    return plain[type(kind).__name__.removesuffix("Type")]


def capture():
    for name, kind in structs().items():
        yield name, msgspec.msgpack.encode(sample(kind)).hex()
        for index, field in enumerate(kind.fields):
            place = index if kind.array_like else repr(field.encode_name)
            yield f"{name}.{field.name}", f"at {place}: {shape(field.type)}{_default(field)}"
    for cls in classes():
        if issubclass(cls, enum.IntEnum | enum.IntFlag):
            for name, member in cls.__members__.items():
                yield f"{label(cls.__module__, cls.__name__)}.{name}", f"code {member.value}"
    for module in modules():
        source = Path(module.__file__).read_text()
        for name, value in vars(module).items():
            if isinstance(value, struct.Struct) and f"\n{name} = " in source:
                yield label(module.__name__, name), f"layout {value.format}"


def _default(field):
    if field.required:
        return ""
    value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return f", default {msgspec.msgpack.encode(value).hex()}"


def reference():
    """The table of messages in docs/internals/wire.md."""
    yield "| Message | Tag | Fields, in order |"
    yield "|---|---|---|"
    for name, kind in structs().items():
        if kind.array_like and not kind.cls.__subclasses__():
            fields = ", ".join(f"`{field.name}` {_written(field.type)}" for field in kind.fields)
            yield f"| `{name}` | {'' if kind.tag is None else kind.tag} | {fields} |"


def _written(kind):
    inner = [_written(part) for part in parts(kind)]
    match kind:
        case inspect.StructType() | inspect.DataclassType() | inspect.EnumType():
            return kind.cls.__name__
        case inspect.UnionType() | inspect.Metadata():
            return " or ".join(inner)
        case inspect.CollectionType():
            return f"[{inner[0]}, …]"
        case inspect.TupleType() | inspect.NamedTupleType():
            return f"[{', '.join(inner)}]"
        case inspect.DictType():
            return f"{{{inner[0]}: {inner[1]}}}"
        case inspect.NoneType():
            return "nil"
        case inspect.LiteralType():
            return " or ".join(map(repr, kind.values))
    return type(kind).__name__.removesuffix("Type").lower()

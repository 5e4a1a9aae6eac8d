"""Checks on the arguments of the training objects."""

from ringlet._collectives.compression import Compression, refuse_auto
from ringlet._group.collectives import Collectives


def check_group(group: object) -> Collectives:
    if not isinstance(group, Collectives):
        raise TypeError(f"group must be what ringlet.join returned, not {type(group).__name__}.")
    return group


def twin(compression: object) -> Compression | None:
    """The same method, with error feedback of its own."""
    if compression is None:
        return None
    if not isinstance(compression, Compression):
        refuse_auto(compression)
        raise TypeError(f"compression must be a ringlet.Compression, not {type(compression).__name__}.")
    return Compression(
        compression.method, ratio=compression.ratio, rank=compression.rank, feedback=compression.feedback
    )

"""One checkpoint: a safetensors file, with the state's manifest and an index of its entries as metadata.

Format 1 has no index. Its arrays are in the manifest's order, wide types first, under one digest.
"""

import functools
import hashlib
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from ringlet._dtypes import Array, dtype_name
from ringlet._errors import MismatchError
from ringlet._safetensors import DTYPES, MAX_HEADER_BYTES, lay_out, read_header, write_header
from ringlet._state.capture import Leaf
from ringlet._state.contents import Worst, worst_in
from ringlet._state.manifest import NewerFormat, decode, entry_name, notes_in
from ringlet._state.snapshot import Snapshot
from ringlet._state.state import State
from ringlet._text import listed, printable, shown
from ringlet._transfer.entry import Entry, new_digest

FORMAT = 2
_BLOCK = 1 << 20

# Any other type is listed as its bytes, as is one that older readers lack. The manifest has the real one.
_SAFETENSORS_DTYPES = {name: code for code, name in DTYPES.items() if code != "C64"}


class Label(msgspec.Struct, frozen=True):
    """Where a state stands in which run, and who saved it."""

    step: int
    group: str = ""
    epoch: int = 0
    run: str = ""
    owner: str = ""
    rank: int | None = None


class _Index(msgspec.Struct):
    label: Label
    entries: list[Entry]
    offsets: dict[str, int]  # Of each entry that the file holds, from the end of the header.
    nbytes: int
    non_finite: list[str]
    traits: list[str]


def write(
    file: BinaryIO,
    snapshot: Snapshot,
    label: Label,
    *,
    with_frozen: bool = True,
    non_finite: list[str] | None = None,
    traits: list[str] | None = None,
) -> None:
    """A file `with_frozen` entries serves other programs too, so it has each name of a tied array."""
    entry_of = {leaf: entry for entry in snapshot.entries for leaf in snapshot.groups[entry.name]}
    held = [
        leaf
        for leaf in snapshot.tree.leaves
        if with_frozen or (not entry_of[leaf].frozen and leaf.name == entry_of[leaf].name)
    ]
    leaves = _by_tensor_name(held)
    places = lay_out({name: _kind(leaf) for name, leaf in leaves.items()})
    offsets = {entry_of[leaves[name]].name: place.data_offsets[0] for name, place in places.items()}
    end = sum(leaf.nbytes for leaf in held)
    index = msgspec.json.encode(_Index(label, snapshot.entries, offsets, end, non_finite or [], traits or []))
    metadata = {
        "ringlet.format": str(FORMAT),
        "ringlet.step": str(label.step),
        "ringlet.group": label.group,
        "ringlet.epoch": str(label.epoch),
        "ringlet.sha256": hashlib.sha256(snapshot.manifest + index).hexdigest(),
        "ringlet.manifest": snapshot.manifest.decode(),
        "ringlet.index": index.decode(),
    }
    if len(header := write_header(places, metadata)) > 8 + MAX_HEADER_BYTES:
        raise OSError("the state's names and plain values take more than the 100 MB that safetensors allows")
    file.write(header)
    for name in places:
        file.write(snapshot.read(entry_of[leaves[name]]).data)


def _kind(leaf: Leaf) -> tuple[str, tuple[int, ...]]:
    code = _SAFETENSORS_DTYPES.get(dtype_name(leaf.dtype))
    return (code, leaf.shape) if code else ("U8", (leaf.nbytes,))


def _by_tensor_name(leaves: list[Leaf]) -> dict[str, Leaf]:
    named: dict[str, Leaf] = {}
    for number, leaf in enumerate(leaves):
        name = leaf.dotted_name
        while name in named or name == "__metadata__":
            name += f"#{number}"
        named[name] = leaf
    return named


class Saved:
    """An open checkpoint of `step`. It stays readable if its file is pruned. Any thread may read it.

    Opening and `verify` raise ValueError, saying what is wrong, for a damaged file, and NewerFormat for a
    later format. In format 1, `entries` and `finite` are known only after `verify`.
    """

    def __init__(self, path: Path, step: int) -> None:
        self.path, self.step = path, step
        self._descriptor = os.open(path, os.O_RDONLY)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        size = os.fstat(self._descriptor).st_size
        _, metadata, self._start = read_header(functools.partial(os.pread, self._descriptor))
        self._index = index = self._read_index(metadata)
        if index.label.step != step:
            raise ValueError(f"it holds step {index.label.step}, not the one in its name")
        if size != self._start + index.nbytes:
            raise ValueError(f"it has {size} bytes instead of {self._start + index.nbytes}")
        self.label, self.run, self.traits = index.label, index.label.run, index.traits
        self.entries, self.non_finite = index.entries, index.non_finite

    @property
    def finite(self) -> bool:
        return not self.non_finite

    def verify(self) -> None:
        """Check every digest, without holding the state in memory."""
        if self.format == 1:
            self._verify_format_1()
            return
        for entry in self.entries:
            if entry.name in self._index.offsets:
                digest = new_digest(entry.kind)
                for block in self._blocks(entry.name, entry.nbytes):
                    digest.update(block.data)
                if digest.digest() != entry.digest:
                    raise ValueError(f"{printable(entry.name)} does not match its digest")

    def check(self, state: State) -> None:
        """Raise MismatchError, naming the entries, unless `state` can be loaded from this file."""
        missing = state.missing(self.manifest, self.entries)
        self._require([entry.name for entry in missing])

    def load(self, state: State) -> None:
        """Load the shared part of `state`. What `check` refuses raises before anything has changed."""
        if len(self._index.offsets) < len(self.entries):
            self.check(state)
        state.load(self.manifest, self.entries, self.read_into)

    def read_into(self, entry: Entry, buffer: memoryview) -> None:
        self._require([entry.name])
        self._fill(buffer, self._index.offsets[entry.name])

    def _require(self, names: list[str]) -> None:
        if absent := [name for name in names if name not in self._index.offsets]:
            raise MismatchError(
                f"{shown(self.path)} was saved with save_frozen=False, on other frozen weights than this "
                f"machine has for {listed(absent)}. Load the base model that the run began with."
            )

    def _fill(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            # macOS refuses to read 2 GiB or more at once.
            count = os.preadv(self._descriptor, [buffer[: 1 << 30]], self._start + offset)
            if not count:
                raise OSError(f"{shown(self.path)} was cut short while it was being read")
            buffer, offset = buffer[count:], offset + count

    def _blocks(self, name: str, nbytes: int) -> Iterator[Array]:
        buffer = np.empty(min(nbytes, _BLOCK), np.uint8)
        for start in range(0, nbytes, _BLOCK):
            block = buffer[: nbytes - start]
            self._fill(block.data, self._index.offsets[name] + start)
            yield block

    def _read_index(self, metadata: dict[str, str]) -> _Index:
        try:
            self.format = int(metadata["ringlet.format"])
            if self.format > FORMAT:
                raise NewerFormat(
                    f"It is in format {printable(str(self.format), 20)}, and this release of ringlet reads "
                    f"up to format {FORMAT}. Upgrade ringlet on this machine."
                )
            self.manifest, self._sha256 = metadata["ringlet.manifest"].encode(), metadata["ringlet.sha256"]
            if self.format == 1:
                return self._index_format_1(Label(int(metadata["ringlet.step"])))
            index = metadata["ringlet.index"].encode()
            if hashlib.sha256(self.manifest + index).hexdigest() != self._sha256:
                raise ValueError("it does not match its digest")
            return msgspec.json.decode(index, type=_Index)
        except NewerFormat:
            raise
        except (KeyError, ValueError, RecursionError) as error:
            raise ValueError(f"its header cannot be read ({printable(str(error))})") from None

    def _index_format_1(self, label: Label) -> _Index:
        self._notes = {entry_name(keys): note for keys, note in notes_in(decode(self.manifest).root).items()}
        offsets, end = {}, 0
        for name, note in sorted(self._notes.items(), key=lambda item: -item[1].dtype.itemsize):
            offsets[name], end = end, end + note.nbytes
        return _Index(label, [], offsets, end, [], [])

    def _verify_format_1(self) -> None:
        whole = hashlib.sha256(self.manifest)
        self.entries, self.non_finite = [], []
        for name, note in self._notes.items():
            digest, worst = new_digest(str(note)), Worst.FINITE
            for block in self._blocks(name, note.nbytes):
                whole.update(block.data)
                digest.update(block.data)
                worst = max(worst, worst_in(block, note.dtype))
            self.entries.append(Entry(name, digest.digest(), note.nbytes, False, str(note)))
            if worst is Worst.NAN:  # The file does not say which infinities are normal.
                self.non_finite.append(name)
        if whole.hexdigest() != self._sha256:
            raise ValueError("its contents do not match its digest")

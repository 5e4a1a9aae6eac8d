"""Finds the files of each split: of one file, a folder, or a data set on the hub."""

import os
import re
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from ringlet._extras import require
from ringlet._finetune.data.formats import SUFFIXES, TEXT, USUAL, suffix_of
from ringlet._finetune.data.rows import BadData, listed

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SPLIT = re.compile(r"(?<![a-z])(train|val|dev|eval|test)(?:ing|id|idation|uation)?(?![a-z])")
# A document may be called "blood test.txt", so a name of several words says nothing about its split.
_TITLE = re.compile(r"[^/]*[a-z][^a-z/.]+[a-z][^/]*\.(txt|text|md)\Z")
# Files that describe a data set. The last three are written by `save_to_disk`.
_ABOUT = re.compile(
    r"(readme|licen[cs]e)(\..*)?|dataset_infos?\.json|dataset_dict\.json|state\.json|cache-.*\.arrow"
)
_HIDDEN = re.compile(r"(\A|/)(\.|__)")
_CARD = re.compile(rb"\A---\s.*?^configs:", re.DOTALL | re.MULTILINE)


class Splits(NamedTuple):
    # The paths or URLs of each split's files.
    files: dict[str, list[str]]
    notes: list[str]
    on_hub: bool = False

    def named(self, *beginnings: str) -> str | None:
        names = sorted(self.files, key=lambda name: name not in beginnings)
        return next((name for start in beginnings for name in names if name.startswith(start)), None)


def find(source: str, subset: str | None) -> Splits:
    """Raises `BadData`."""
    path = Path(source).expanduser()
    if not os.path.exists(path):
        if _HUB_NAME.fullmatch(source) and suffix_of(source) not in SUFFIXES:
            return _by_card(source, subset, on_hub=True)
        raise BadData("there is no such file. A hub data set is named as OWNER/NAME")
    if (card := path / "README.md").is_file() and _CARD.search(card.read_bytes()):
        return _by_card(str(path), subset, on_hub=False)
    if subset and not (path := path / subset).is_dir():
        raise BadData(f"it has no subset {listed([subset])}. Leave out --subset, or name a folder within it")
    return _by_names(path) if path.is_dir() else Splits({"train": [str(path)]}, [])


def _by_names(folder: Path) -> Splits:
    """A file is in the split that its path names. If none is named for training, those with no name are."""
    paths = (path for path in folder.rglob("*") if path.is_file() and not _ABOUT.fullmatch(path.name.lower()))
    names = sorted(filterfalse(_HIDDEN.search, (str(path.relative_to(folder)) for path in paths)))
    usable = [name for name in names if suffix_of(name) in SUFFIXES]
    usable = [name for name in usable if suffix_of(name) not in TEXT] or usable
    files: dict[str, list[str]] = {}
    for name in usable:
        found = _SPLIT.search(_TITLE.sub("", name.lower()))
        split = {"val": "validation", "dev": "validation"}.get(found[1], found[1]) if found else "other"
        files.setdefault(split, []).append(str(folder / name))
    if "train" not in files and "other" in files:
        files["train"] = files.pop("other")
    if not files:
        raise BadData(f"it has no file whose name ends in {USUAL}")
    skipped = sorted(set(names) - set(usable))
    return Splits(files, [f"Files that are not read: {listed(skipped)}"] * bool(skipped))


def _by_card(source: str, subset: str | None, on_hub: bool) -> Splits:
    """`datasets` knows which files a data set's card gives to each subset and split."""
    datasets = require("datasets", "finetune")
    try:
        builder = datasets.load_dataset_builder(source, subset)
    except Exception as error:  # datasets passes on those of fsspec and the hub's client.
        if names := re.search(r"(?:available configs|Available): \[(.*?)\]", str(error)):
            raise BadData(f"choose one of its subsets with --subset: {names[1][:500]}") from None
        what = "there is no such file, and the hub's data set" if on_hub else "it"
        raise BadData(f"{what} cannot be loaded: {error.__cause__ or error}") from None
    files = {str(split): list(paths) for split, paths in builder.config.data_files.items()}
    if on_hub and (foreign := [p for paths in files.values() for p in paths if not p.startswith("hf://")]):
        raise BadData(f"its card names files that are not on the hub: {listed(foreign)}")
    others = [name for name in builder.builder_configs if name != builder.config.name]
    note = f"The subset is {listed([builder.config.name])}. --subset takes another: {listed(others)}"
    return Splits(files, [note] * bool(others and not subset), on_hub)

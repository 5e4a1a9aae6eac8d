"""The trained state on this machine's disk, a file for each unit. Copies and checkpoints are the same thing.

    step-00000120-5f3a9c1e07b2-9d41c07a66e3/run.json
                                            unit-0001.safetensors

No file depends on the split, so any set of machines that has every unit of one version can go on from it.
"""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import msgspec

from ringlet._checkpoints import disk
from ringlet._errors import MismatchError, RingletError
from ringlet._log import log
from ringlet._pipeline.progress import FOLDER, Version
from ringlet._recipe import differences
from ringlet._text import printable
from ringlet._wording import setting

FORMAT = 1
_UNIT = re.compile(r"unit-([0-9]{4})\.safetensors")
_WHOLE = re.compile(r"[^.].*")
_TEMPORARY = "ringlet-pipeline-"


class Record(msgspec.Struct, frozen=True):
    """run.json."""

    format: int
    identity: dict[str, str] = {}
    losses: list[float] = []
    #: What the members had to agree on. Release 0.1.0 did not keep it.
    settings: dict[str, str] = {}


class Snapshots:
    """Owns a checkpoint folder, or else a temporary one. Any thread may call it."""

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        identity: Mapping[str, str],
        former: Mapping[str, str] = {},
        settings: Mapping[str, str] = {},
        fixed: Collection[str] = (),
    ) -> None:
        """Refuses a folder with another `identity`, or another value for one of the `settings` in `fixed`.

        `former` leads from a value that older checkpoints have in their identity to today's.
        """
        self.durable, self._identity, self._settings = folder is not None, dict(identity), dict(settings)
        with self._disk(folder or tempfile.gettempdir()):
            self._root = self._temporary_folder() if folder is None else Path(folder)
            self._root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._root).close()
        for version in self.holdings():
            record = self.record(version) or Record(FORMAT, self._identity)
            stored = {name: former.get(was, was) for name, was in record.identity.items()}
            if other := differences(stored, identity) or self.changes(record.settings, fixed):
                raise MismatchError(
                    f"The checkpoint in {self._root} is of another job: it differs in {other}. "
                    "To start afresh, use another folder."
                )

    def holdings(self) -> dict[Version, list[int]]:
        found = {}
        for match, path in disk.matching(self._root, FOLDER):
            units = disk.matching(path, _UNIT) if (path / "run.json").exists() else ()
            found[Version(int(match[1]), match[2], match[3])] = [int(unit[1]) for unit, _ in units]
        return found

    def folder(self, version: Version) -> Path:
        return self._root / version.folder

    def path(self, version: Version, unit: int) -> Path:
        return self._root / version.folder / f"unit-{unit:04d}.safetensors"

    def changes(self, stored: Mapping[str, str], names: Collection[str] | None = None) -> str:
        """How the settings, or those with these names, differ from what a checkpoint has `stored`."""
        known = [name for name in self._settings if name in stored and (names is None or name in names)]
        return differences({name: stored[name] for name in known}, {n: self._settings[n] for n in known})

    def begin(self, version: Version, losses: list[float]) -> None:
        """Before the first of a version's units."""
        if not (file := self._root / version.folder / "run.json").exists():
            with self.creating(file) as temporary:
                record = Record(FORMAT, self._identity, losses[: version.step], self._settings)
                temporary.write_bytes(msgspec.json.encode(record))

    def write(self, version: Version, unit: int, save: Callable[[Path], None]) -> None:
        if not (file := self.path(version, unit)).exists():
            with self.creating(file) as temporary:
                save(temporary)

    def read(self, version: Version, unit: int, load: Callable[[int, Path], None]) -> bool:
        """False if the file is damaged. It is then set aside."""
        try:
            load(unit, self.path(version, unit))
        except OSError as error:
            self.set_aside(self.path(version, unit), error)
            return False
        return True

    def set_aside(self, file: Path, why: object) -> None:
        log.warning("%s is damaged, and is not used: %s", file, printable(str(why)))
        with contextlib.suppress(FileNotFoundError):
            file.replace(file.with_suffix(".damaged"))

    @contextlib.contextmanager
    def creating(self, file: Path) -> Iterator[Path]:
        """Gives a name to write to. The file appears whole or not at all."""
        with self._disk(self._root), disk.drafting(file) as temporary:
            yield temporary

    def sync(self, version: Version) -> None:
        """Make a version outlast a power cut, before an older one is removed for it."""
        if self.durable:
            with self._disk(self._root):
                for _, path in disk.matching(self.folder(version), _WHOLE):
                    with contextlib.suppress(FileNotFoundError):  # Set aside or removed since it was listed.
                        disk.sync(path)
            disk.sync_folder(self.folder(version))
            disk.sync_folder(self._root)

    def prune(self, newest: Version, keep: Collection[Version]) -> None:
        for version in self.holdings():
            if version.step <= newest.step and version != newest and version not in keep:
                self.remove(version)

    def remove(self, version: Version) -> None:
        shutil.rmtree(self._root / version.folder, ignore_errors=True)

    def close(self) -> None:
        if not self.durable:
            self._remove()

    def record(self, version: Version) -> Record | None:
        file = self._root / version.folder / "run.json"
        try:
            record = msgspec.json.decode(file.read_bytes(), type=Record)
        except FileNotFoundError:
            return None
        except (OSError, msgspec.DecodeError) as error:
            self.set_aside(file, error)
            return None
        if record.format != FORMAT:
            raise RingletError(
                f"{file} has format {record.format}, and this ringlet reads {FORMAT}. Upgrade it."
            )
        if len(record.losses) != version.step:
            self.set_aside(file, f"it has the losses of {len(record.losses)} steps")
            return None
        return record

    def _temporary_folder(self) -> Path:
        """A killed process cannot remove its folder, so the next one does. A lock shows which are in use."""
        for lock in Path(tempfile.gettempdir()).glob(f"{_TEMPORARY}*/lock"):
            with contextlib.suppress(OSError), lock.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(lock.parent)
        root = Path(tempfile.mkdtemp(prefix=_TEMPORARY))
        held = (root / "locking").open("w")
        fcntl.flock(held, fcntl.LOCK_EX)
        (root / "locking").rename(root / "lock")

        def remove(owner: int) -> None:
            if os.getpid() == owner:
                shutil.rmtree(root, ignore_errors=True)
            held.close()

        self._remove = weakref.finalize(self, remove, os.getpid())
        return root

    @contextlib.contextmanager
    def _disk(self, place: str | os.PathLike[str]) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = f"Choose another folder with {setting('checkpoint') if self.durable else 'TMPDIR'}"
            raise RingletError(f"Cannot keep the trained state in {place}: {error}. {advice}.") from None

"""An output folder: whose run it holds, and what that run has measured. No other run's file is replaced."""

import contextlib
import fcntl
import math
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict

from ringlet._checkpoints.disk import replacing
from ringlet._errors import RingletError
from ringlet._finetune.job import Description
from ringlet._models import files
from ringlet._recipe import Recipe, Role
from ringlet._version import RELEASE

RECORD = "run.json"
CHECKPOINTS, BEST = "checkpoints", "best"
PLOT = "loss.png"
VALIDATION = "validation.jsonl"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
MODEL = "model.safetensors"
# What a run writes, and what would make other tools load something else in its place.
_RESERVED = (
    RECORD,
    CHECKPOINTS,
    BEST,
    PLOT,
    VALIDATION,
    ADAPTER,
    ADAPTER_CONFIG,
    MODEL,
    f"{MODEL}.index.json",
    *files.NAMES,
    files.TEMPLATES,
)
_FORMAT = 1
FIRST_RELEASE = "0.1.0"


class Record(Struct):
    format: int
    model: str
    data: str
    recipe: Recipe
    # Of the result in the folder, or 0 if it has none yet.
    steps: int = 0
    # By the number of steps done.
    losses: dict[int, float] = field(default_factory=dict)
    validation_losses: dict[int, float] = field(default_factory=dict)
    answer_before: str | None = None
    answer_after: str | None = None
    # The settings that the user chose.
    given: list[str] = field(default_factory=list)
    # Of a model from the hub.
    commit: str | None = None
    # That began the run.
    release: str = FIRST_RELEASE
    # By which helpers find what they keep of this run.
    run: str = ""

    def defaults(self) -> dict[str, Any]:
        """The other settings. The run resumes with these, whatever the defaults have become."""
        return {name: value for name, value in asdict(self.recipe).items() if name not in self.given}


class FolderInUse(RingletError):
    """Another process writes to the folder."""


def lock(folder: Path) -> contextlib.ExitStack:
    """It lasts until the result is closed. Raises `FolderInUse`."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some network file systems have no locks.
            if isinstance(error, BlockingIOError):
                raise FolderInUse(f"Another process is writing to {folder}") from None
        return stack.pop_all()


class Output:
    """Holds a lock on the folder until `close`. For one thread."""

    record: Record

    def __init__(self, folder: Path) -> None:
        """Raises `RingletError` if the folder cannot be written, or holds what is not a run's."""
        self.folder = folder
        self.checkpoints = folder / CHECKPOINTS
        with self._errors():
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            record = self._read_record()
            #: Of the run whose work the folder holds.
            self.earlier = record if record and (record.steps or any(self.checkpoints.glob("*"))) else None
            #: For a job that this machine starts. Helpers may have work of it, although the folder has none.
            self.run = (record and record.run) or secrets.token_hex(8)
            self.close = lock(folder).close

    def claim(self, job: Description) -> None:
        """Raises `RingletError` if the folder holds the work of a run that `job` does not continue."""
        earlier, recipe = self.earlier, job.recipe
        advice = "Nothing in it was changed. Give another --output, or delete that folder"
        if earlier and (differences := recipe.differences(earlier.recipe, Role.IDENTITY)):
            resume = "To resume that run, repeat its command"
            if differences == ["the data"] and earlier.release == FIRST_RELEASE:
                resume = (
                    f"If the data is unchanged, then ringlet {FIRST_RELEASE}, which began that run, misread "
                    "it or left its answers without an end, and that release can finish it. If it "
                    "dropped a column, --columns ignore=NAME resumes it here"
                )
            raise RingletError(
                f"{self.folder} holds a run of {earlier.model} on {earlier.data}, which differs in "
                f"{'; '.join(differences)}. {advice}. {resume}."
            )
        if earlier and earlier.run not in ("", job.run) and earlier.recipe.lr != recipe.lr:
            raise RingletError(f"{self.folder} holds another run, with --lr {earlier.recipe.lr:g}. {advice}.")
        if earlier and earlier.steps > recipe.steps:
            raise RingletError(
                f"{self.folder} holds the result of {earlier.steps} steps, and this run has only "
                f"{recipe.steps}. {advice}."
            )
        self.record = earlier or Record(_FORMAT, job.model_name, job.data_name, recipe, release=RELEASE)
        self.record.recipe, self.record.given, self.record.run = recipe, job.given, job.run
        if job.hub and job.model_name == self.record.model:
            self.record.commit = job.hub.commit
        self.save_record()

    def best(self) -> tuple[float, int]:
        """The validation loss and the step of the result in best/."""
        with contextlib.suppress(OSError, KeyError, msgspec.DecodeError):
            record = msgspec.json.decode((self.folder / BEST / RECORD).read_bytes(), type=Record)
            return record.validation_losses[record.steps], record.steps
        return math.inf, 0

    def save_record(self) -> None:
        self.write(RECORD, msgspec.json.format(msgspec.json.encode(self.record)) + b"\n")

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """The file appears whole, or keeps its old contents."""
        with self._errors(), replacing(self.folder / name) as file:
            yield file

    def _read_record(self) -> Record | None:
        present = [name for name in _RESERVED if os.path.lexists(self.folder / name)]
        if not present:
            return None
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            record = msgspec.json.decode((self.folder / RECORD).read_bytes(), type=Record)
            if record.format == _FORMAT:
                with contextlib.suppress(OSError, ValueError):  # Release 0.1.0 kept the commit only here.
                    adapter = files.settings(ADAPTER_CONFIG, (self.folder / ADAPTER_CONFIG).read_bytes())
                    record.commit = record.commit or adapter.get("revision")
                return record
        raise RingletError(
            f"{self.folder} already holds {', '.join(present)}, but no {RECORD} that this release can "
            "read, so it is not a run to resume. Nothing in it was changed. Give a new folder as --output."
        )

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror or error
            raise RingletError(f"Cannot write to the folder {self.folder}: {cause}.") from None

"""The checkpoints in a directory: their names, which to resume from, and which to remove."""

import contextlib
import hashlib
import re
from pathlib import Path

from ringlet._checkpoints.disk import matching
from ringlet._checkpoints.file import Label, Saved
from ringlet._errors import RingletError
from ringlet._log import log
from ringlet._state.manifest import NewerFormat
from ringlet._text import listed, shown

_KEPT = 2
_NAME = re.compile(r"ringlet-step(\d+)-group[\w-]*-epoch(\d+)(-nonfinite)?(-\w{8})?\.safetensors", re.ASCII)


class Directory:
    """Members may share one. For one thread at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._sound: dict[Path, bool] = {}  # Whether each file that was written or verified here is finite.
        self._strangers = self._listed()  # What was there before this process, until its first save.
        self._warned: set[Path] = set()

    def steps(self) -> set[int]:
        return {step for step, _ in self._listed()}

    def path_for(self, label: Label, *, finite: bool) -> Path:
        """A name under which nothing but the same state can be replaced."""
        group = re.sub(r"[^\w-]", "_", label.group[:64], flags=re.ASCII)
        stem = f"ringlet-step{label.step:09d}-group{group}-epoch{label.epoch}{'' if finite else '-nonfinite'}"
        path = self.path / f"{stem}.safetensors"
        with contextlib.suppress(OSError, ValueError):
            if Saved(path, label.step).run != label.run:
                return self.path / f"{stem}-{hashlib.sha256(label.run.encode()).hexdigest()[:8]}.safetensors"
        return path

    def newest(self) -> Saved | None:
        tried: set[Path] = set()
        spoilt: list[Saved] = []
        # Listed anew each time: a member that shares the directory may replace a file with a later one.
        while untried := [(step, path) for step, path in self._listed() if path not in tried]:
            step, path = untried[0]
            tried.add(path)
            try:
                saved = Saved(path, step)
                saved.verify()
            except FileNotFoundError:
                continue
            except NewerFormat as error:
                raise RingletError(f"Cannot resume from {shown(path)}. {error}") from None
            except (OSError, ValueError) as error:
                self._pass_over(path, f"the damaged checkpoint {shown(path)}: {str(error).rstrip('.')}")
                continue
            self._sound[path] = saved.finite
            if saved.finite:
                for each in spoilt:
                    reason = f"it has NaN or infinite values in {listed(each.non_finite)}"
                    self._pass_over(each.path, f"the checkpoint {shown(each.path)}: {reason}")
                return saved
            spoilt.append(saved)
        return spoilt[0] if spoilt else None

    def prune(self, written: Path, label: Label, *, finite: bool) -> None:
        """Remove this run's files behind the last `_KEPT` sound ones up to `written`, but for a finite one.

        Later steps stay: a faster member may have written them.
        """
        self._sound[written] = finite
        self._report_strangers(label)
        files = self._listed()
        self._sound = {path: self._sound[path] for _, path in files if path in self._sound}
        kept = 1
        for step, path in files:
            # The same step from another group or epoch neither counts nor goes yet.
            if step >= label.step:
                continue
            try:
                saved = Saved(path, step)
                if saved.run != label.run:
                    continue
                if (kept < _KEPT or not finite) and path not in self._sound:
                    saved.verify()
                    self._sound[path] = saved.finite
            except (NewerFormat, OSError):
                continue
            except ValueError:
                if kept >= _KEPT and finite:
                    log.warning("Removing the damaged checkpoint %s.", shown(path))
                    path.unlink(missing_ok=True)
                continue
            if kept < _KEPT or (not finite and self._sound[path]):
                kept, finite = kept + 1, finite or self._sound[path]
            else:
                path.unlink(missing_ok=True)

    def _listed(self) -> list[tuple[int, Path]]:
        """The step and path of each checkpoint, newest first."""
        found = [(int(match[1]), int(match[2]), path) for match, path in matching(self.path, _NAME)]
        return [(step, path) for step, _, path in sorted(found, reverse=True)]

    def _pass_over(self, path: Path, what: str) -> None:
        if path not in self._warned:
            self._warned.add(path)
            log.warning("Passing over %s.", what)

    def _report_strangers(self, label: Label) -> None:
        strangers, self._strangers = self._strangers, []
        for step, path in strangers:
            if step > label.step and path not in self._warned:
                with contextlib.suppress(OSError, ValueError):
                    same = Saved(path, step).run == label.run
                    log.warning(
                        "%s is of step %d%s, and this run is at step %d. It is kept%s, and a restart would "
                        "prefer it. Move it away if that is not what you want.",
                        shown(path),
                        step,
                        "" if same else " of another run",
                        label.step,
                        " until the run has passed it" if same else "",
                    )
                    return

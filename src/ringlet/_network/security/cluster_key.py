"""The secret that the machines of one cluster share, as a token and as a file.

A token is `ringlet1-` and the base32 of the key and a checksum; the digit is the format's version. The
file holds the token on one line, so either can be made from the other by copying.
"""

import base64
import contextlib
import hashlib
import itertools
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from ringlet._errors import RingletError
from ringlet._network.security.home import MAX_FILE_SIZE, home, read_or_create, read_private, write_private
from ringlet._text import shown

KEY_SIZE = 32
_CHECKSUM_SIZE = 3  # 35 bytes are 56 base32 digits, with no padding
_PREFIX = "ringlet1-"
_PUBLISHED = hashlib.sha256(b"ringlet open cluster key: anyone may use this").digest()
# What mail, chat programs, shells and editors put around or inside a pasted token.
_DECORATION = re.compile("[\\s\"'`\u00ad\u200b-\u200f\u2018\u2019\u201c\u201d\u2060\ufeff]")
_ADVICE = "`ringlet key` prints the token on a machine of the cluster"


def key_path() -> Path:
    return home() / "cluster_key"


def key_in_environment() -> bool:
    return bool(os.environ.get("RINGLET_KEY", "").strip())


def stored_key_may_be_shared() -> bool:
    """False only if no key is stored, or it was made here and has never been printed or sent."""
    content = read_private(key_path())
    return content is not None and read_private(_unshared_path()) != _fingerprint(content)


def note_key_shared() -> None:
    """Call before handing out the key that `ClusterKey.load()` gives."""
    if not key_in_environment():
        with contextlib.suppress(OSError):  # a read-only home cannot have its key replaced either
            _unshared_path().unlink()


def _unshared_path() -> Path:
    return home() / "cluster_key.unshared"


def _fingerprint(content: bytes) -> bytes:
    return f"1 {hashlib.sha256(content).hexdigest()}\n".encode()


@dataclass(frozen=True)
class ClusterKey:
    secret: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        return cls(os.urandom(KEY_SIZE))

    @classmethod
    def load(cls, open: bool = False) -> Self:
        """The published key if `open`, else `RINGLET_KEY`, else the stored one, made on first use.

        Raises `RingletError` for a bad variable or a damaged file, which is left as it is.
        """
        if open:
            return cls(_PUBLISHED)
        if key_in_environment():
            try:
                return cls.from_token(os.environ["RINGLET_KEY"])
            except ValueError as error:
                raise RingletError(f"RINGLET_KEY is not usable: {error}") from None
        path, fresh = key_path(), cls.generate()._file_content()
        content = read_or_create(path, fresh)
        if content == fresh:
            write_private(_unshared_path(), _fingerprint(content), replace=True)
        try:  # PowerShell's `>` writes UTF-16.
            return cls.from_token(content.decode(json.detect_encoding(content), "replace"))
        except ValueError as error:
            raise RingletError(
                f"{shown(path)} is damaged, and was left as it is: {error} Put that token in the file, or "
                "run `ringlet pair` to fetch it, or delete the file to start a new cluster."
            ) from None

    @classmethod
    def from_token(cls, text: str) -> Self:
        """Raises `ValueError`, which never quotes `text`: a damaged token is still most of a secret."""
        bare = _DECORATION.sub("", text).lower() if len(text) <= MAX_FILE_SIZE else ""
        match = re.fullmatch(r"ringlet([0-9]{1,4})-(.*)", bare)
        if not match:
            raise ValueError(
                f"a cluster key is a generated token that starts with {_PREFIX!r}. Passphrases are refused, "
                f"because they can be guessed offline. {_ADVICE}."
            )
        if match[1] != "1":
            raise ValueError(f"the token has format {match[1]}, and this ringlet reads 1: upgrade ringlet.")
        if not re.fullmatch("[a-z2-7]{56}", match[2]):
            raise ValueError(f"the token is cut short or has stray characters. {_ADVICE}.")
        key = cls(base64.b32decode(match[2].upper())[:KEY_SIZE])
        if key.token() != bare:
            raise ValueError(f"the token's checksum is wrong, so a character was changed. {_ADVICE}.")
        return key

    def derive(self, purpose: bytes) -> bytes:
        """A key that tells nothing about this one, or about those for other purposes."""
        return HKDF(hashes.SHA256(), KEY_SIZE, None, purpose).derive(self.secret)

    def token(self) -> str:
        checksum = hashlib.sha256(_PREFIX.encode() + self.secret).digest()[:_CHECKSUM_SIZE]
        return _PREFIX + base64.b32encode(self.secret + checksum).decode().lower()

    def store(self) -> Path | None:
        """Make this the stored key. Returns the backup of the file that it replaced, if there was one."""
        path, backup = key_path(), None
        old = read_private(path)
        if old == self._file_content():
            return None
        if old is not None:
            if len(old) > MAX_FILE_SIZE:
                raise RingletError(f"{shown(path)} is too large to be a key. Move it away and try again.")
            names = (path.with_name(f"{path.name}.backup-{number}") for number in itertools.count(1))
            backup = next(name for name in names if write_private(name, old, replace=False))
        write_private(path, self._file_content(), replace=True)
        return backup

    def _file_content(self) -> bytes:
        return f"{self.token()}\n".encode()

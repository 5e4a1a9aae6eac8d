"""The authenticated ciphers that seal records.

Connections use libsodium's, from PyNaCl. Its wheels hold the library, so their speed does not depend on how
Python was built, and the C executor can call the same functions.
"""

import functools
import importlib
import time
from typing import Any

import nacl.bindings  # noqa: F401 (it starts libsodium, which then picks its code for this processor)
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

# PyNaCl's public functions take only `bytes`, and would copy each record three times.
_sodium = importlib.import_module("nacl._sodium")
_ffi = _sodium.ffi
_TRIAL_BYTES = 256 << 10

Bytes = bytes | bytearray | memoryview


class SodiumAead:
    """Any thread may call it. `out` has exactly the length of what is written to it."""

    def __init__(self, name: str, prefix: str) -> None:
        def function(suffix: str) -> Any:
            return getattr(_sodium.lib, f"{prefix}_{suffix}")

        self.name, self._encrypt, self._decrypt = name, function("encrypt"), function("decrypt")
        self.key_size: int = function("keybytes")()
        self.nonce_size: int = function("npubbytes")()
        self.tag_size: int = function("abytes")()
        #: Of the functions that encrypt and decrypt, for C.
        self.addresses = [
            int(_ffi.cast("uintptr_t", _ffi.addressof(_sodium.lib, f"{prefix}_{suffix}")))
            for suffix in ("encrypt", "decrypt")
        ]

    def seal(self, key: bytes, nonce: bytes, header: Bytes, payload: Bytes, out: memoryview) -> None:
        plain, associated, sealed = self._borrow(key, nonce, payload, header, out, self.tag_size)
        null = _ffi.NULL
        self._encrypt(sealed, null, plain, len(plain), associated, len(associated), null, nonce, key)

    def open(self, key: bytes, nonce: bytes, header: Bytes, sealed: Bytes, out: memoryview) -> bool:
        """Returns whether the tag is right."""
        given, associated, plain = self._borrow(key, nonce, sealed, header, out, -self.tag_size)
        null = _ffi.NULL
        return not self._decrypt(
            plain, null, null, given, len(given), associated, len(associated), nonce, key
        )

    def _borrow(
        self, key: bytes, nonce: bytes, data: Bytes, header: Bytes, out: memoryview, growth: int
    ) -> tuple[Any, Any, Any]:
        """libsodium checks no lengths."""
        source, target = _ffi.from_buffer(data), _ffi.from_buffer(out, require_writable=True)
        if (len(key), len(nonce), len(target)) != (self.key_size, self.nonce_size, len(source) + growth):
            raise ValueError(f"{self.name} was given a key, nonce or buffer of the wrong length")
        return source, _ffi.from_buffer(header), target

    @functools.cached_property
    def bytes_per_second(self) -> float:
        """Of sealing, on one core: the best of a few trials, as another process may interrupt one."""
        key, nonce, payload = bytes(self.key_size), bytes(self.nonce_size), bytes(_TRIAL_BYTES)
        out, seconds = memoryview(bytearray(_TRIAL_BYTES + self.tag_size)), []
        for _ in range(5):
            started = time.perf_counter()
            self.seal(key, nonce, b"", payload, out)
            seconds.append(time.perf_counter() - started)
        return _TRIAL_BYTES / min(seconds)


class _Gcm:
    name, key_size, nonce_size, tag_size = "AES-128-GCM", 16, 12, 16

    def seal(self, key: bytes, nonce: bytes, header: Bytes, payload: Bytes, out: memoryview) -> None:
        AESGCM(key).encrypt_into(nonce, payload, header, out)

    def open(self, key: bytes, nonce: bytes, header: Bytes, sealed: Bytes, out: memoryview) -> bool:
        try:
            AESGCM(key).decrypt_into(nonce, sealed, header, out)
        except InvalidTag:
            return False
        return True


Aead = SodiumAead | _Gcm

AEGIS = SodiumAead("AEGIS-128L", "crypto_aead_aegis128l")
CHACHA = SodiumAead("ChaCha20-Poly1305", "crypto_aead_chacha20poly1305_ietf")
# For pairing, which works between all releases.
GCM = _Gcm()


def fastest() -> SodiumAead:
    """AEGIS where the processor has AES instructions. Without them it is the slower by far."""
    return max(AEGIS, CHACHA, key=lambda aead: aead.bytes_per_second)

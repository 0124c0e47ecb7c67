"""Digests of hidden text. They use no key, so that runs of any two machines can be compared."""

import hashlib
from functools import lru_cache

from trainprobe.schema.hidden import HIDDEN_START

_SALT = b"trainprobe text"  # tables of precomputed hashes do not apply
_DIGITS = 16  # two texts are taken for equal once in 2^64
_LONGEST_GUESSABLE = 24  # people type shorter passwords than that, and generated keys are longer
_ROUNDS = 100_000  # each guess costs so many hashes, and a recording pays it once for each password


def hide(text: str, is_password: bool = False, digits: int = _DIGITS) -> str:
    """The slow digest is for passwords only: a batch may hold thousands of other texts."""
    raw = text.encode("utf-8", "backslashreplace")
    if is_password and len(text) <= _LONGEST_GUESSABLE:
        digest = _slow_digest(raw)
    else:
        digest = hashlib.blake2b(raw, salt=_SALT, digest_size=_DIGITS // 2).hexdigest()
    return f"{HIDDEN_START}{digest[:digits]}>"


@lru_cache(1024)
def _slow_digest(raw: bytes) -> str:
    return hashlib.pbkdf2_hmac("sha256", raw, _SALT, _ROUNDS).hex()

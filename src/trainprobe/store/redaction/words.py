"""Tells the words with which programs choose an option from other text."""

import re

from trainprobe.schema.setting_names import words_of

_WORD = re.compile(
    r"[a-z]{1,14}|[A-Z]{1,10}"  # nearest, BSND
    r"|[a-z]{0,12}(\d{1,4}[a-z]{0,4}){1,2}"  # resnet101, e4m3fn
    r"|[A-Z]{0,3}(\d{1,3}[A-Z]{0,3}){1,2}"  # BF16, NC1HWC0
    # AdamW, ReduceLROnPlateau, Float32, Conv2d
    r"|[a-z]{0,10}([A-Z]{1,4}[a-z]{1,12}){1,4}[A-Z]{0,3}(8|16|32|64|[123][dD])?"
    r"|(FLOAT|BFLOAT|UINT)\d{1,2}"
)
_LONGEST_WORD = 32
_OPTION = re.compile(r"[A-Za-z_][\w.:+-]{0,47}", re.ASCII)
_MOST_WORDS, _MOST_DASHES = 6, 2  # more are a sentence or a passphrase
_SHORT_NUMBER = re.compile(r"[-+]?\d{0,4}(\.\d*)?(e[-+]?\d{1,3})?|\.\.\.")
_WEAK_PASSWORD = re.compile(r"(?i)passw|secret")
_AXES = re.compile(r"[A-Za-z\d_,.()* ]{0,100}")
_PIECE = re.compile(r"[A-Za-z\d]+")
_NAMES_TEXT = re.compile(
    r"(^|_)(text|prompt|caption|sentence|question|answer|instruction|template|transcript|document"
    r"|content|message|query|response|completion|word|email|user|username)s?$"
)
# Generated keys are longer than this, and mix letters with digits or have no word's length.
RANDOM_RUN = re.compile(
    r"(?<![A-Za-z\d])(?![A-Za-z]{1,24}\d{1,4}[A-Za-z]{0,8}(?![A-Za-z\d]))"
    r"(?!(?:[A-Z][a-z]{2,14}(?:V?\d[dD]?)?){3,8}(?![A-Za-z\d]))"  # Conv2DBackpropFilter
    r"(?:(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{20,}|[A-Za-z]{40,})"
)


def is_option(text: str) -> bool:
    """Such as `mean`, `flash_attention_2`, `cuda:0` or `bshd,bthd->bhst`."""
    if not _OPTION.fullmatch(text):
        return bool(len(text) < 24 and _SHORT_NUMBER.fullmatch(text)) or is_equation(text)
    is_short = len(_PIECE.findall(text)) <= _MOST_WORDS and text.count("-") <= _MOST_DASHES
    return is_short and has_only_words(text) and not _WEAK_PASSWORD.search(text)


def has_only_words(text: str) -> bool:
    """Whether all letters and digits in it make such words, whatever stands between them."""
    pieces = _PIECE.findall(text)
    return text.isascii() and all(len(x) <= _LONGEST_WORD and _WORD.fullmatch(x) for x in pieces)


def is_equation(text: str) -> bool:
    """Of einsum or einops: the result has the operands' axes, or all axes have short names."""
    operands, arrow, result = text.partition("->")
    if not (arrow and _AXES.fullmatch(operands) and _AXES.fullmatch(result)):
        return False
    is_terse = all(len(axis) <= 2 for axis in _PIECE.findall(text))
    return is_terse or set(filter(str.isalpha, result)) <= set(operands)


def names_text(name: str) -> bool:
    """Under such a name, a single word is data too."""
    return bool(_NAMES_TEXT.search(words_of(name)))

"""Numbers as people read them. None is rounded to 0, 1 or 100%, which would say "none" or "equal".

frontend/src/format.ts follows the same rules, so that a page and the terminal agree.
"""

_MOST_DIGITS = 17  # of a float64


def significant(number: float, digits: int) -> str:
    return _unless_whole(number, digits, "g")


def fixed(number: float, decimals: int) -> str:
    return _unless_whole(number, decimals, "f")


def cosine(number: float) -> str:
    return fixed(round(number, 13), 6)  # later decimals are the rounding of its float64 sums


def percent(share: float, decimals: int = 0) -> str:
    share, least = round(share, 9), 10.0**-decimals  # parts that add up leave less than that
    text = f"{100 * share:.{decimals}f}"
    if float(text) == 0 < share:
        return f"<{least:g}%"
    if float(text) == 100 and share != 1:
        return f">{100 - least * (share < 1):g}%"
    return f"{text}%"


def _unless_whole(number: float, precision: int, kind: str) -> str:
    def rounds_to_whole() -> bool:
        return abs(float(f"{number:.{precision}{kind}}")) in {0, 1} - {abs(number)}

    while precision < _MOST_DIGITS and rounds_to_whole():
        precision += 1
    return f"{number:{',' * (kind == 'f')}.{precision}{kind}}"

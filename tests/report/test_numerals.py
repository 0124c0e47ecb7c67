import pytest

from trainprobe.report.profile_costs import duration
from trainprobe.schema.numerals import fixed, percent, significant


@pytest.mark.parametrize(
    ("write", "number", "precision", "text"),
    [
        (fixed, 0.99999987, 6, "0.9999999"),
        (fixed, -0.9996, 3, "-0.9996"),
        (fixed, 1.0, 3, "1.000"),
        (fixed, 0.004, 1, "0.004"),
        (fixed, 1234.56, 1, "1,234.6"),
        (significant, 1.00012, 4, "1.0001"),
        (significant, 2.00012, 4, "2"),
        (percent, 0.004, 0, "<1%"),
        (percent, 0.9999, 1, ">99.9%"),
        (percent, 1.002, 0, ">100%"),
        (percent, 0.1 + 0.2 + 0.7 - 1e-15, 0, "100%"),
        (percent, 0.0, 0, "0%"),
    ],
)
def test_nothing_is_rounded_to_none_or_equal(write, number, precision, text):
    assert write(number, precision) == text


def test_a_short_time_is_not_0():
    assert [duration(us) for us in (0.04, 6.25, -1e-12)] == ["0.04 us", "6.2 us", "0 us"]

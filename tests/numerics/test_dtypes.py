import ml_dtypes
import pytest

from trainprobe.schema.dtypes import float_format, numpy_dtype

FP8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


@pytest.mark.parametrize("name", ["float64", "float32", "float16", "bfloat16", *FP8])
def test_formats_agree_with_the_library(name):
    info = ml_dtypes.finfo(numpy_dtype(name))
    expected = float(info.eps) / 2, float(info.smallest_subnormal), float(info.max)
    assert float_format(name) == expected

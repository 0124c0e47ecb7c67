"""Builds the optional C kernel. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernel = Extension(
    "trainprobe.numerics._kernel",
    sources=sorted(glob("src/trainprobe/numerics/_kernel*.c")),
    depends=sorted(glob("src/trainprobe/numerics/_kernel*.h")),
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    py_limited_api=True,
    # These come after the user's CFLAGS: fast math would drop the tests for NaN. Traps are
    # masked while the kernel runs, and saying so lets loops with comparisons vectorise.
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-g0",
        "-fno-fast-math",
        "-fno-trapping-math",
        "-fno-strict-aliasing",
        "-fvisibility=hidden",
        "-pthread",
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
    # Without a compiler the NumPy twin takes over.
    optional=True,
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp310"}})

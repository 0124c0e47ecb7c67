"""The most that a device can do, by its maker's data sheet, without sparsity."""

import re
from typing import NamedTuple


class Peak(NamedTuple):
    """TFLOP/s and GB/s. 0 is unknown."""

    float32: float = 0.0
    tf32: float = 0.0
    float16: float = 0.0  # and bfloat16
    float8: float = 0.0
    memory: float = 0.0
    host_link: float = 0.0  # about four fifths of its PCIe generation's rate

    def tflops(self, dtype: str) -> float:
        return float(getattr(self, dtype.removeprefix("b"), 0.0)) if dtype[-1:].isdigit() else 0.0


# The first that matches a device's name.
_PEAKS = {
    r"\bB200": Peak(75, 1100, 2250, 4500, 7700, 50),
    r"\bH200 NVL": Peak(60, 417, 835, 1671, 4800, 50),
    r"\bH200": Peak(67, 495, 989, 1979, 4800, 50),
    r"\bH100 NVL": Peak(60, 417, 835, 1671, 3900, 50),
    r"\bH[18]00 PCIe": Peak(51, 378, 756, 1513, 2000, 50),
    r"\bH[18]00": Peak(67, 495, 989, 1979, 3350, 50),
    r"\bA[18]00.*80GB PCIe": Peak(19.5, 156, 312, 0, 1935, 25),
    r"\bA[18]00.*80GB": Peak(19.5, 156, 312, 0, 2039, 25),
    r"\bA[18]00\b": Peak(19.5, 156, 312, 0, 1555, 25),
    r"\bV100-PCIE": Peak(14, 0, 112, 0, 900, 12.5),
    r"\bV100\b": Peak(15.7, 0, 125, 0, 900, 12.5),
    r"\bL40S": Peak(91.6, 183, 362, 733, 864, 25),
    r"\bL4\b": Peak(30.3, 60, 121, 242, 300, 25),
    r"\bT4\b": Peak(8.1, 0, 65, 0, 320, 12.5),
    r"\bMI350X": Peak(144.2, 0, 2310, 4614, 8000, 50),
    r"\bMI325X": Peak(163.4, 654, 1307, 2615, 6000, 50),
    r"\bMI300X": Peak(163.4, 654, 1307, 2615, 5300, 50),
    r"\bMI300A": Peak(122.6, 490, 981, 1961, 5300, 0),
    r"\bMI210": Peak(45.3, 0, 181, 0, 1638, 25),
}


def peak_of(name: str, cube_flops: float) -> Peak:
    """An NPU's follows from its cores' cycles. They take four times as many in fp32."""
    if cube_flops:
        return Peak(cube_flops / 4e12, cube_flops / 2e12, cube_flops / 1e12)
    return next((peak for pattern, peak in _PEAKS.items() if re.search(pattern, name)), Peak())

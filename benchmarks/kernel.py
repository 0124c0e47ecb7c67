"""Speed of the fingerprint on the CPU.

python benchmarks/kernel.py [--kernel NAME] [--threads N]

For another device, see `trainprobe selftest`.
"""

import argparse
import timeit
from collections.abc import Callable, Iterator
from functools import partial

import torch

from trainprobe.capture.torch_base.host_fingerprint import fingerprint_host
from trainprobe.numerics import scan
from trainprobe.numerics.fingerprint import decode, sketch_distance


def best_seconds(work: Callable[[], object]) -> float:
    number = max(1, int(0.003 / min(timeit.repeat(work, number=1, repeat=2))))
    return min(timeit.repeat(work, number=number, repeat=9)) / number


def cases() -> Iterator[tuple[str, torch.Tensor]]:
    for count in (1, 64, 4096, 131072):
        yield f"fp32 {count}", torch.randn(count)
    x = torch.randn(256, 512)
    for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float64):
        yield f"{str(dtype)[6:]} 131072", x.to(dtype)
    for dtype in (torch.int64, torch.int32, torch.bool):
        yield f"{str(dtype)[6:]} 131072", (x * 100).to(dtype)
    yield "tiny values 131072", x * 1e-20
    yield "causal mask 512x512", torch.full((512, 512), torch.finfo().min).triu(1)
    for shape in ((64, 64), (192, 64), (512, 512), (1536, 512), (512, 1536), (4096, 4096)):
        yield f"transposed {shape}", torch.randn(shape).T
    yield "transposed bf16 (1536, 512)", torch.randn(1536, 512).bfloat16().T
    yield "transposed (1001, 777)", torch.randn(1001, 777).T
    for heads in (torch.randn(2, 32, 8, 8), torch.randn(2, 256, 8, 64)):
        width = heads.shape[-1]
        yield f"heads of {width}", heads.transpose(1, 2)
        yield f"heads of {width}, transposed", heads.permute(0, 2, 3, 1)
        yield f"heads of {width}, half rows", heads.transpose(1, 2)[..., width // 2 :]
    yield "expanded rows", x[:1].expand(256, 512)
    yield "expanded columns", x[:, :1].expand(256, 512)
    yield "fp32 64 MB", torch.randn(2**24)
    yield "bf16 64 MB", torch.randn(2**25, dtype=torch.bfloat16)


def on_host() -> None:
    print(f"kernel {scan.KERNEL}, {torch.get_num_threads()} threads")
    print(f"{'':30}{'microseconds':>13}{'GB/s':>8}{'torch.sum GB/s':>16}")
    for name, tensor in cases():
        seconds = best_seconds(partial(fingerprint_host, tensor))
        line = f"{name:30}{seconds * 1e6:13.2f}{tensor.nbytes / seconds / 1e9:8.1f}"
        if tensor.element_size() > 1:
            line += f"{tensor.nbytes / best_seconds(tensor.sum) / 1e9:16.1f}"
        print(line)
    raw, other = (fingerprint_host(torch.randn(100)) for _ in range(2))
    distance = partial(sketch_distance, decode(raw), decode(other))
    for name, work in (("decode", partial(decode, raw)), ("sketch_distance", distance)):
        print(f"{name:30}{best_seconds(work) * 1e6:13.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", choices=scan.KERNELS, default=scan.KERNEL)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    scan.use_kernel(args.kernel)
    on_host()


if __name__ == "__main__":
    main()

"""CPU time and peak memory of `trainprobe diff-weights`, as the checkpoints grow.

    python benchmarks/weights_cost.py [--layers 4 16]

The reference is a decoder in float32, as one safetensors file a layer. One suspect is a torch file
of the same weights. The other is a conversion: cast to bfloat16, renamed, transposed, and with
queries, keys and values fused.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

WIDTH, VOCABULARY = 1024, 32768
MIB = 1 << 20


def write(folder: Path, layers: int) -> None:
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    (folder / "reference").mkdir()
    weights = {"embed.weight": torch.randn(VOCABULARY, WIDTH)}
    save_file(weights, folder / "reference" / "embed.safetensors")
    converted = {"wte.weight": weights["embed.weight"].bfloat16()}
    shapes = dict.fromkeys("qkvo", (WIDTH, WIDTH))
    shapes |= {"up": (4 * WIDTH, WIDTH), "down": (WIDTH, 4 * WIDTH)}
    for number in range(layers):
        layer = {name: torch.randn(shape) for name, shape in shapes.items()}
        named = {f"layers.{number}.{name}.weight": x for name, x in layer.items()}
        save_file(named, folder / "reference" / f"{number}.safetensors")
        weights |= named
        layer["qkv"] = torch.cat([layer.pop(name) for name in "qkv"])
        converted |= {f"h.{number}.c_{n}.w": x.bfloat16().T.contiguous() for n, x in layer.items()}
    torch.save(weights, folder / "same.pt")
    torch.save(converted, folder / "converted.pt")


def measure(*arguments: object) -> tuple[str, float, float]:
    command = [sys.executable, "-m", "trainprobe", "diff-weights", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        status = child.stdout.read().split()[0]
        usage = os.wait4(child.pid, 0)[2]
    return status, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        return write(options.write, options.layers[0])
    print(f"largest tensor: {4 * WIDTH * VOCABULARY / MIB:.0f} MiB")
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as scratch:
            # In another process, since a child's peak memory starts from its parent's.
            writer = [sys.executable, __file__, "--write", scratch, "--layers", str(layers)]
            subprocess.run(writer, check=True)
            size = Path(scratch, "same.pt").stat().st_size / MIB
            for name in "same", "converted":
                status, seconds, peak = measure(f"{scratch}/reference", f"{scratch}/{name}.pt")
                print(
                    f"{size:6.0f} MiB, {name:9}  {status:10} {seconds:5.1f} s CPU {peak:5.0f} MiB"
                )


if __name__ == "__main__":
    main()

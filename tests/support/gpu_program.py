"""Runs a made-up program on a made-up GPU, and writes its trace. Times are in us."""

import json
from contextlib import contextmanager

from support.captures import span

LAUNCH, LATENCY = 10, 5


class Program:
    def __init__(self):
        self.events, self.now, self.streams, self._number = [], 1000, {}, 0

    @contextmanager
    def inside(self, name, cat="python_function", **arguments):
        self.events.append(event := span(cat, name, self.now, 0, **arguments))
        yield event
        event["dur"] = self.now - event["ts"]

    def work(self, length, name=None, cat="python_function"):
        with self.inside(name or "", cat):
            self.now += length
        if name is None:
            self.events.pop()

    def launch(self, length, kernel="gemm", stream=7, after=0, call="cudaLaunchKernel", **given):
        self._number += 1
        with self.inside(call, "cuda_runtime", correlation=self._number):
            self.now += LAUNCH // 2
        start = max(self.now + LATENCY, self.streams.get(stream, 0) + 1, after)
        cat = "gpu_memcpy" if kernel.startswith("Memcpy") else "kernel"
        self.events.append(
            span(cat, kernel, start, length, stream, correlation=self._number, **given)
        )
        self.streams[stream] = start + length

    def operator(self, name, length, kernel="gemm", shapes=(), dtype="c10::BFloat16", **given):
        inputs = {"Input Dims": shapes, "Input type": [dtype] * len(shapes)} if shapes else {}
        with self.inside(name, "cpu_op", **inputs):
            self.now += LAUNCH // 2
            self.launch(length, kernel, **given)

    def sync(self, call="cudaStreamSynchronize"):
        with self.inside(call, "cuda_runtime"):
            self.now = max(self.now, *self.streams.values()) + 2

    def item(self):
        with self.inside("aten::item", "cpu_op"):
            self.now += 2
            self.sync()


def traced(path, step, steps=4, **keys):
    """`step` is called with the program for each."""
    program = Program()
    for number in range(steps):
        with program.inside(f"ProfilerStep#{number}", "user_annotation"):
            step(program)
    device = [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]
    path.write_text(json.dumps({"deviceProperties": device, "traceEvents": program.events} | keys))
    return path

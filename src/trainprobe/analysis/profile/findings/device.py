"""Findings in the device's time. Only what lies on the critical path is promised."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainprobe.analysis.profile.account import compiling_operators
from trainprobe.analysis.profile.calls import Mask
from trainprobe.analysis.profile.costs import Computing
from trainprobe.analysis.profile.critical_path import Amounts
from trainprobe.analysis.profile.finding import Finding, heaviest, stack_of
from trainprobe.analysis.profile.peaks import Peak
from trainprobe.analysis.profile.steps import Steps
from trainprobe.schema.profile import COMMUNICATION, COMPUTE, COPY, is_point_to_point

_LARGE_COPY = 1 << 16  # bytes. A smaller copy costs its sync, not its transfer.
_FP32_KERNEL = re.compile(
    r"sgemm|scudnn|f32f32_f32f32|simt|ffma|^Cijk_\w+?_S(_B)?_(Bias|MT|UserArgs)"
)
_UNALIGNED_KERNEL = re.compile(r"(bf16|f16|h\d+gemm|s\d+gemm).*align[124]\b")
_LAYOUT = re.compile(r"nchwToNhwc|nhwcToNchw|^batched_transpose_|^TransData")
_REDUCES = re.compile("reduce", re.IGNORECASE)
_SIXTEEN_BITS = ("float16", "bfloat16")
_REACHED = 0.65  # of its peak, by a large product in 16 bits
_THROTTLED = 0.95
# Megabytes from which a packet uses its link well, and the GB/s that it then reaches.
_PACKETS = {"RDMA": (1.0, 20.0), "HCCS": (16.0, 18.0), "PCIE": (16.0, 18.0), "SIO": (16.0, 100.0)}
_RETRY_MS = 4000  # HCCL's default timeout, 4.096 us times 2**20, is a little more


class DeviceFindings:
    def __init__(self, steps: Steps, computing: Computing, peak: Peak, compiled_ns: float) -> None:
        self._steps, self._computing, self._peak = steps, computing, peak
        self._calls, self._kernels, self._compiled_ns = steps.calls, steps.kernels, compiled_ns
        self._lengths = (self._kernels["end"] - self._kernels["start"]) * steps.is_counted
        self._is_ascend = steps.calls.capture.is_ascend
        is_pageable = self._named(re.compile("Pageable")) & (self._kernels["kind"] == COPY)
        self.pageable: Mask = is_pageable & (self._kernels["bytes"] > _LARGE_COPY)
        self.pageable |= is_pageable & (self._kernels["bytes"] == 0) & (self._lengths > 100_000)

    def __iter__(self) -> Iterator[Finding]:
        for find in (
            *(self._copies, self._fp32, self._shapes, self._layouts, self._ai_cpu),
            *(self._dynamic_shapes, self._throttling, self._packets, self._communication),
        ):
            yield from find() if len(self._kernels) else ()

    def _named(self, pattern: re.Pattern[str], column: str = "name") -> Mask:
        names, inverse = np.unique(self._kernels[column], return_inverse=True)
        fits = [bool(pattern.search(self._calls.text(name))) for name in names.tolist()]
        return np.array(fits, bool)[inverse]

    def _finding(self, kind: str, saved: Any, detail: str, advice: str) -> Iterator[Finding]:
        if (saved > 0).any():
            time = self._steps.gain_us(device=saved)
            yield Finding(
                kind=kind,
                time_us=time,
                where=self._where(saved),
                detail=detail,
                advice=advice.strip(),
            )

    def _where(self, saved: Amounts) -> str:
        calls, chosen = self._calls, saved > 0
        rows, weights = self._steps.launched[chosen], saved[chosen]
        forward = [text.removesuffix(" backward") for text in calls.texts]
        name = heaviest(calls.operators[rows], weights, forward)[0]
        name *= "::" in name or not (self._kernels["kind"][chosen] == COMMUNICATION).any()
        if not name or self._is_ascend:
            kernel = heaviest(self._kernels["type"][chosen], weights, calls.texts)[0]
            name = f"{kernel} of {name}" if name else kernel
        module, share = heaviest(calls.modules[rows], weights, calls.texts)
        if share <= 0.5:
            used = set(np.unique(calls.modules[rows]).tolist())
            stacks = [stack_of(text) if n in used else "" for n, text in enumerate(calls.texts)]
            module, share = heaviest(calls.modules[rows], weights, stacks)
        source, of_source = heaviest(calls.sources[rows], weights, calls.texts)
        places = [f"module {module}"] * (share > 0.5) + [source] * (of_source > 0.25)
        return name + f" in {', '.join(places)}" * bool(places)

    def _count(self, chosen: Any, noun: str) -> str:
        return self._steps.in_a_step(np.count_nonzero(chosen * self._steps.is_counted), noun)

    def _copies(self) -> Iterator[Finding]:
        pinned = self._kernels["bytes"] / (self._peak.host_link or 25.0)
        megabytes = (self._kernels["bytes"] * self.pageable * self._steps.is_counted).sum() / 1e6
        yield from self._finding(
            "pageable copy",
            np.maximum(self._lengths - pinned, 1) * self.pageable,
            f"{megabytes / self._steps.count:,.1f} MB in a step are in memory that is not pinned",
            "Pin it (pin_memory=True in the DataLoader), and copy with non_blocking=True.",
        )

        chosen = self._named(re.compile("HtoD|DtoH")) & (self._kernels["bytes"] > _LARGE_COPY)
        lengths = self._lengths * (chosen & ~self.pageable)
        computing = self._lengths[self._kernels["kind"] == COMPUTE].sum()
        yield from self._finding(
            "exposed copy",
            lengths * min(computing / max(lengths.sum(), 1), 1.0),
            f"nothing is computed during {self._count(lengths, 'transfer')}",
            "Copy on a side stream while the device computes, as by prefetching the next batch.",
        )

    def _fp32(self) -> Iterator[Finding]:
        computing, peak = self._computing, self._peak
        has_flops = [work.flop != 0 for work in computing.works]
        dtypes = [computing.dtype(kind) for kind in range(len(has_flops))]
        is_tf32, is_fp32, is_unknown = (
            computing.each([own == dtype and on for own, on in zip(dtypes, has_flops, strict=True)])
            > 0
            for dtype in ("tf32", "float32", "")
        )
        is_unknown |= self._steps.launched == 0
        is_fp32 |= is_unknown & self._named(_FP32_KERNEL) & ~self._named(re.compile("tf32"))
        is_tf32 |= is_unknown & self._named(re.compile("tf32"))
        # A narrow product is bound by its bytes, of which 16 bits save half.
        ratio = min(peak.float32 / peak.float16, 0.5) if peak.float16 else 0.125
        flops, sizes = (computing.each([w[n] or 0 for w in computing.works]) for n in (0, 1))
        ridge = 1000 * peak.float16 / peak.memory if peak.memory else 200.0
        intensity = np.where(flops * sizes > 0, flops / np.maximum(sizes, 1), ridge)
        left = np.clip(ratio * ridge / np.maximum(2 * intensity, 1e-9), ratio, 0.5)
        saved = self._lengths * np.where(is_tf32, 0.5, is_fp32 * (1 - left))
        saved *= (self._kernels["kind"] == COMPUTE) & ~self._named(_LAYOUT, "type")
        can_tf32 = peak.tf32 and not self._is_ascend and saved[is_fp32].sum() > saved[is_tf32].sum()
        is_old = peak.float16 and not peak.tf32 and peak.float16 < 150
        yield from self._finding(
            "fp32 matmul",
            saved,
            f"matrices are multiplied in fp32, by {self._count(saved, 'kernel')}",
            f"Run forward under torch.autocast with {'float16' if is_old else 'bfloat16'}."
            + " torch.set_float32_matmul_precision('high') gains a part of it." * bool(can_tf32),
        )

    def _shapes(self) -> Iterator[Finding]:
        """Only products that are in fact far slower than the device can be."""
        computing, multiple = self._computing, 16 if self._is_ascend else 8
        odd = [
            [size for size in work.sizes if size % multiple and size > 4 * multiple]
            if work.dtype in _SIXTEEN_BITS
            else []
            for work in computing.works
        ]
        size = len(odd)
        times, flops = (
            np.bincount(computing.kinds, x, size) for x in (self._lengths, computing.flops)
        )
        is_16 = np.array(
            [work.dtype in _SIXTEEN_BITS and bool(work.sizes) for work in computing.works]
        )
        rates = flops / np.maximum(times, 1)
        best = 1000 * _REACHED * self._peak.float16 or rates[is_16].max(initial=0)
        moved = [(work.bytes or 0) / (work.flop or 1) for work in computing.works]
        least = np.maximum(
            1 / max(best, 1e-9), np.array(moved) / (_REACHED * self._peak.memory or 500)
        )
        shares = np.clip(1 - rates * least, 0, 1) * np.array(list(map(bool, odd)))
        saved = self._lengths * computing.each((shares * (shares > 0.4)).tolist())
        has_no_shapes = computing.each([not work.sizes for work in computing.works]) > 0
        saved += 0.6 * self._lengths * (has_no_shapes & self._named(_UNALIGNED_KERNEL))
        worst = odd[int(np.bincount(computing.kinds, saved, size).argmax())]
        yield from self._finding(
            "unaligned shapes",
            saved,
            f"a size{f' of {max(worst):,}' if worst else ''} is no multiple of {multiple}, "
            "so the matrix units are used badly",
            f"Pad it to {max(worst) + -max(worst) % 64:,}."
            if worst
            else "Pad it to a multiple of 64.",
        )

    def _layouts(self) -> Iterator[Finding]:
        chosen = self._named(_LAYOUT, "type")
        yield from self._finding(
            "layout conversion",
            self._lengths * chosen,
            f"tensors are only rearranged, by {self._count(chosen, 'kernel')}",
            "Set torch.npu.config.allow_internal_format = False."
            if self._is_ascend
            else "Convert the model and its inputs once: .to(memory_format=torch.channels_last).",
        )

    def _ai_cpu(self) -> Iterator[Finding]:
        kernels, computing = self._kernels, self._computing
        chosen = self._named(re.compile("AI_?CPU", re.IGNORECASE), "unit")
        chosen |= self._named(re.compile("AiCpu_")) & self._is_ascend
        chosen &= (kernels["kind"] == COMPUTE) & ~self._named(re.compile("AicpuKernel|^GetNext"))
        for kind in np.argsort(-np.bincount(kernels["type"], self._lengths * chosen))[:3]:
            own = chosen & (kernels["type"] == kind)
            dtypes = {computing.works[n].dtype for n in np.unique(computing.kinds[own]).tolist()}
            wide = min(dtypes & {"int64", "float64", "int32"}, default="")
            yield from self._finding(
                "ai cpu",
                self._lengths * own,
                f"it runs on the AI CPU, not on the AI cores ({self._count(own, 'kernel')})",
                f"Give it float32 instead of {wide}, if the values allow; or use another operator."
                if wide
                else "Give it a dtype that the AI cores take, or use another operator.",
            )

    def _dynamic_shapes(self) -> Iterator[Finding]:
        if self._compiled_ns:
            compiling, kernels = compiling_operators(self._steps), self._kernels
            order = np.argsort(kernels["start"], kind="stable")
            turns = np.searchsorted(kernels["start"][order], compiling.ends)
            weights = np.zeros(len(kernels))
            np.add.at(
                weights, order[turns.clip(0, len(order) - 1)], compiling.ends - compiling.starts
            )
            yield Finding(
                kind="dynamic shapes",
                time_us=self._compiled_ns / 1000 / self._steps.count,
                where=self._where(weights),
                detail=f"{len(turns):,} operators are compiled for new shapes while the NPU waits",
                advice="Call torch_npu.npu.set_compile_mode(jit_compile=False).",
            )

    def _throttling(self) -> Iterator[Finding]:
        points, kernels = self._calls.capture.frequencies, self._kernels
        if len(np.unique(points["device"])) > 1:
            points = points[points["device"] == self._steps.device]
        if not len(points):
            return
        points = points[np.argsort(points["time"], kind="stable")]
        turns = np.searchsorted(points["time"], (kernels["start"] + kernels["end"]) // 2, "right")
        top, now = points["megahertz"].max(), points["megahertz"][np.maximum(turns - 1, 0)]
        is_slowed = (now < _THROTTLED * top) & (kernels["kind"] == COMPUTE)
        for each in self._finding(
            "throttling",
            self._lengths * is_slowed * (1 - now / top),
            f"the AI cores run at down to {now.min():,.0f} MHz instead of {top:,.0f}",
            "Check this NPU's temperature and power with npu-smi info.",
        ):
            each.where = f"NPU {self._steps.device}"
            yield each

    def _packets(self) -> Iterator[Finding]:
        kernels = self._kernels
        rows = np.flatnonzero(kernels["kind"] == COMMUNICATION)
        row_at = dict(zip((kernels["start"][rows] // 1000).tolist(), rows.tolist(), strict=True))
        small, resent = np.zeros((2, len(kernels)))
        worst: dict[str, float] = defaultdict(float)
        for each in self._calls.capture.collectives:
            if (row := row_at.get(each.start // 1000)) is None:
                continue
            for name, transport in each.transports.items():
                large, rate = _PACKETS.get(name, (0.0, 1.0))
                if name == "RDMA" and transport.milliseconds - transport.megabytes / 2 > _RETRY_MS:
                    resent[row] = 1e6 * (transport.milliseconds - transport.megabytes / rate)
                    continue
                sizes = [(mb, *rest) for mb, rest in transport.sizes.items() if mb < large]
                lost = sum(max(time - count * mb / rate, 0) for mb, count, time in sizes)
                # Planes send side by side, so their times add up to more than the collective's.
                transit = each.waits[0] if each.waits else transport.milliseconds
                if each.size < 1e6 * large * 8:
                    small[row] += 1e6 * lost * min(transit / (transport.milliseconds or 1), 1)
                    worst[name] += lost
        self._explained = np.minimum(small + resent, self._lengths)
        link = max(worst, key=worst.__getitem__, default="")
        yield from self._finding(
            "small packets",
            small * self._steps.is_counted,
            f"packets are too small for {link}, in {self._count(small, 'collective')}",
            "Send fewer, larger messages: raise DDP's bucket_cap_mb, or join tensors first.",
        )
        yield from self._finding(
            "retransmission",
            resent * self._steps.is_counted,
            f"an RDMA transfer takes over {_RETRY_MS // 1000} s, as when packets are sent again",
            "Check that HCCL_RDMA_TC and HCCL_RDMA_SL match the switches' priority flow control.",
        )

    def _communication(self) -> Iterator[Finding]:
        chosen = self._kernels["kind"] == COMMUNICATION
        receives = [c.start for c in self._calls.capture.collectives if is_point_to_point(c.type)]
        is_pipeline = chosen & np.isin(self._kernels["start"] // 1000, np.array(receives) // 1000)
        lengths, chosen = self._lengths - self._explained, chosen & ~is_pipeline
        yield from self._finding(
            "communication",
            lengths * chosen,
            f"{self._count(chosen, 'collective')}; this much is not hidden behind computing",
            "Overlap it with computing: start it earlier, with async_op=True, and wait later. "
            + "If it reduces gradients, send them in 16 bits, and use no_sync() while accumulating."
            * bool(2 * lengths[chosen & self._named(_REDUCES)].sum() > lengths[chosen].sum()),
        )
        yield from self._finding(
            "pipeline bubble",
            lengths * is_pipeline,
            f"{self._count(is_pipeline, 'transfer')} between stages, with nothing to compute",
            "Use more micro-batches or an interleaved schedule, and give the stages equal work.",
        )

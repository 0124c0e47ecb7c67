"""Tells from a GPU kernel's name whether it communicates, and how.

Only the function's own name and namespaces count. Those of computing kernels often have a type
such as `Allreduce<4>`, which reduces within a warp, among their template arguments.
"""

import re

from trainprobe.schema.profile import collective_type

# On lower-case words, each after a "_". The first rule that matches gives the type: an empty one
# means that the kernel computes, and None that its name tells the type.
_RULES: tuple[tuple[str, str | None], ...] = (
    (r"^_triton_(poi|red|per|tem|for|unk)_", ""),  # Inductor names them after the ops around them
    (r"_(n|r|ms)ccl", None),  # NCCL, RCCL, MSCCL and MSCCL++
    (r"gemm|matmul", ""),  # fused with a collective, which it hides
    (r"_(warp|block)_all_?reduce", ""),
    (r"_deep_ep_.*(layout|epilogue|mask_buffer)", ""),
    (r"_deep_ep_.*(dispatch|combine|notify)|_moe_?a2_?a_(dispatch|combine)", "alltoall"),
    (r"_deep_ep_", None),
    # vLLM, SGLang and AITER; QuickReduce; FlashInfer over PCIe
    (r"_cross_device_reduce|_quickreduce_|_pcie_ipc_", "allreduce"),
    (r"_userbuffers_.*_rs(_|$)", "reducescatter"),  # Transformer Engine
    (r"_userbuffers_.*_ag$", "allgather"),
    (r"_userbuffers_", "allreduce"),
    (r"_kuserbuffers_(push|pull)", "other"),
    (r"_symmetric_memory_(barrier|put_signal|wait_signal)|_(nv|roc)shmem", None),
    (r"_a2_?a_kernel", "alltoall"),
    # PyTorch's symmetric memory, TensorRT-LLM, FlashInfer, and kernels written in Triton
    (r"_all_?(reduce|gather|to_?all)|_reduce_?scatter", None),
)
_PATTERNS = [(re.compile(pattern), kind) for pattern, kind in _RULES]
_LONGEST = 2000  # a function's name comes before its arguments, which can be far longer


def collective_of(name: str) -> str:
    """The type of collective, which may be "other". Empty for a kernel that computes."""
    own = _qualified_name(name[:_LONGEST])
    words = re.sub(r"[\W_]+|(?<=[a-z\d])(?=[A-Z])", "_", f"_{own}").lower()
    for pattern, kind in _PATTERNS:
        if pattern.search(words):
            return _type_in(own) if kind is None else kind
    return ""


def _type_in(name: str) -> str:
    """The function's own name says more than its namespaces."""
    kinds = map(collective_type, reversed(name.split("::")))
    return next((kind for kind in kinds if kind != "other"), "other")


def _qualified_name(name: str) -> str:
    """Without the return type, template arguments and parameters. ROCm leaves some mangled."""
    if mangled := re.match(r"_ZN?L?(?=\d)", name):
        parts, rest = [], name[mangled.end() :]
        while length := re.match(r"\d{1,4}", rest):
            end = length.end() + int(length[0])
            parts.append(rest[length.end() : end])
            rest = rest[end:]
        return "::".join(parts)
    kept, depth = [], 0
    for character in name.replace("(anonymous namespace)::", ""):
        depth += character in "<(["
        kept += [character] * (depth == 0)
        depth -= character in ">)]" and depth > 0
    return "".join(kept).strip().removeprefix("void ")

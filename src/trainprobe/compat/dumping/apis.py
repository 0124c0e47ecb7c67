"""What an API is to a dump, and where collectives put their results."""

from typing import Any, NamedTuple

# Each collective, and the position and keyword of the argument that receives its result.
COLLECTIVES: dict[str, tuple[int, str] | None] = {
    **dict.fromkeys(
        ("all_reduce", "broadcast", "reduce", "scatter", "recv", "irecv"), (0, "tensor")
    ),
    **dict.fromkeys(("all_gather_into_tensor", "_all_gather_base"), (0, "output_tensor")),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor"), (0, "output")),
    **dict.fromkeys(("_reduce_scatter_base", "all_to_all_single"), (0, "output")),
    "all_gather_single": (0, "output_tensor"),
    "reduce_scatter_single": (0, "output"),
    "all_gather": (0, "tensor_list"),
    "all_to_all": (0, "output_tensor_list"),
    "gather": (1, "gather_list"),
    **dict.fromkeys(("send", "isend", "batch_isend_irecv")),
}


class Api(NamedTuple):
    owner: Any
    attribute: str
    stem: str  # of its entries' names

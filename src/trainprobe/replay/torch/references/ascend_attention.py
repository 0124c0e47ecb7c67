"""Ascend's fusion attention: its layouts and mask modes, restated as plain attention."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from trainprobe.replay.torch.references.attention import Attention, Band, causal
from trainprobe.replay.torch.references.limits import Unsupported

# Values of sparse_mode. The last three take a fixed triangle in place of the real mask.
_BANDED_MASK, _FULL_MASK, _CAUSAL_TOP_LEFT, _CAUSAL_BOTTOM_RIGHT, _WINDOW = range(5)
_TRIANGLE_SIDE = 2048
_NO_LIMIT = 2**31 - 1


@dataclass(frozen=True)
class _Call:
    """The arguments that the forward and backward share, spelled as the schemas spell them."""

    query: Tensor
    key: Tensor
    value: Tensor
    head_num: int
    input_layout: str
    scale: float
    pse: Tensor | None = None
    padding_mask: Tensor | None = None
    atten_mask: Tensor | None = None
    keep_prob: float = 1.0
    pre_tockens: int = _NO_LIMIT
    next_tockens: int = _NO_LIMIT
    actual_seq_qlen: Sequence[int] | None = None
    actual_seq_kvlen: Sequence[int] | None = None
    sparse_mode: int = _BANDED_MASK
    sink: Tensor | None = None
    dropout_mask: Tensor | None = None

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "_Call":
        names = {field.name for field in fields(cls)}
        given = {name: value for name, value in arguments.items() if name in names}
        for name in "actual_seq_qlen", "actual_seq_kvlen":
            if isinstance(given.get(name), Tensor):
                given[name] = given[name].tolist()
        call = cls(**given)
        if call.keep_prob < 1 or call.dropout_mask is not None:
            raise Unsupported("dropout draws its mask on the device")
        if call.padding_mask is not None:
            raise Unsupported("padding_mask has no documented meaning")
        if call.atten_mask is not None:
            if not _BANDED_MASK <= call.sparse_mode <= _WINDOW:
                raise Unsupported(f"sparse_mode {call.sparse_mode} has no reference")
            if call.sparse_mode >= _CAUSAL_TOP_LEFT and not _is_triangle(call.atten_mask):
                raise Unsupported(
                    f"sparse_mode {call.sparse_mode} is defined only for the "
                    f"{_TRIANGLE_SIDE} x {_TRIANGLE_SIDE} mask that is True above its diagonal"
                )
        return call

    @property
    def layout(self) -> str:
        return self.input_layout.upper()

    def by_head(self, tensor: Tensor, *, keys: bool = False) -> Tensor:
        """A (batch, head, position, feature) view. Packed sequences form one batch."""
        if self.layout in ("BSH", "SBH"):
            heads = self.head_num
            if keys:
                heads = heads * self.key.shape[-1] // self.query.shape[-1]
            tensor = tensor.unflatten(-1, (heads, -1))
        match self.layout:
            case "BNSD":
                return tensor
            case "BSH" | "BSND":
                return tensor.transpose(1, 2)
            case "SBH":
                return tensor.permute(1, 2, 0, 3)
            case "TND":
                return tensor.transpose(0, 1)[None]
        raise Unsupported(f"the layout {self.input_layout} has no reference")

    def new_output(self) -> Tensor:
        width = self.by_head(self.value, keys=True).shape[-1]
        if self.layout in ("BSH", "SBH"):
            width *= self.head_num
        return self.query.new_zeros(*self.query.shape[:-1], width)

    def sequences(self) -> Iterator[tuple[slice, slice, Attention]]:
        """Each independent attention, with the query and key positions that it covers."""
        for rows, columns in self._spans():
            query = self.by_head(self.query)[:, :, rows]
            key = self.by_head(self.key, keys=True)[:, :, columns]
            value = self.by_head(self.value, keys=True)[:, :, columns]
            queries, keys = query.shape[2], key.shape[2]
            bias = self._bias(queries, keys)
            hidden, band = self._visibility(queries, keys)
            attention = Attention(query, key, value, self.scale, bias, hidden, band, self.sink)
            yield rows, columns, attention

    def _spans(self) -> list[tuple[slice, slice]]:
        if self.layout != "TND":
            if self.actual_seq_qlen or self.actual_seq_kvlen:
                raise Unsupported("sequence lengths are documented only for the layout TND")
            return [(slice(None), slice(None))]
        query_ends, key_ends = self.actual_seq_qlen or (), self.actual_seq_kvlen or ()
        if len(query_ends) != len(key_ends):
            raise Unsupported("the queries and keys hold different numbers of sequences")
        # Zeros at the end stand for sequences that are left out.
        ends = [(0, 0), *(end for end in zip(query_ends, key_ends, strict=True) if any(end))]
        spans = [(slice(a[0], b[0]), slice(a[1], b[1])) for a, b in pairwise(ends)]
        if any(span.stop < span.start for pair in spans for span in pair):
            raise Unsupported("the sequence lengths are not cumulative")
        if ends[-1] != (len(self.query), len(self.key)):
            raise Unsupported("the result is not defined for tokens outside every sequence")
        return spans

    def _bias(self, queries: int, keys: int) -> Tensor | None:
        if self.pse is None:
            return None
        if self.layout == "TND" or self.pse.shape[2:] not in ((queries, keys), (1, keys)):
            raise Unsupported("a packed or compressed pse has no reference")
        # Unlike PyTorch's bias, pse joins the product of query and key before the scale.
        return self.pse * self.scale

    def _visibility(self, queries: int, keys: int) -> tuple[Tensor | None, Band | None]:
        # Without a mask the operator ignores the mode and the token limits.
        if self.atten_mask is None:
            return None, None
        if self.sparse_mode in (_CAUSAL_TOP_LEFT, _CAUSAL_BOTTOM_RIGHT):
            bottom_right = self.sparse_mode == _CAUSAL_BOTTOM_RIGHT
            return None, causal(queries, keys, bottom_right=bottom_right)
        if self.sparse_mode == _WINDOW:
            diagonal = keys - queries
            return None, Band(diagonal - self.pre_tockens, diagonal + self.next_tockens)
        hidden = self.atten_mask.bool()
        if self.layout == "TND":
            # One mask, sized for the longest sequence, serves them all.
            hidden = hidden[..., :queries, :keys]
        if hidden.dim() not in (2, 4) or hidden.shape[-2:] != (queries, keys):
            raise Unsupported("atten_mask does not have one entry for each query and key")
        if self.sparse_mode == _BANDED_MASK:
            outside = Band(-self.pre_tockens, self.next_tockens).hides(range(queries), keys)
            if (outside & ~hidden).any():
                raise Unsupported(
                    "atten_mask shows keys beyond pre_tockens or next_tockens, "
                    "for which the result is not defined"
                )
        return hidden, None


def _is_triangle(mask: Tensor) -> bool:
    if mask.shape[-2:] != (_TRIANGLE_SIDE, _TRIANGLE_SIDE):
        return False
    return torch.equal(mask.bool(), torch.ones_like(mask, dtype=torch.bool).triu(1))


def fusion_attention(**arguments: Any) -> tuple[Tensor]:
    """Predicts the output alone: the softmax statistics have the device's own layout."""
    call = _Call.of(arguments)
    out = call.new_output()
    for rows, _, attention in call.sequences():
        call.by_head(out)[:, :, rows] = attention.forward()[0]
    return (out,)


def fusion_attention_grad(
    *, dy: Tensor, scale_value: float = 1.0, attention_in: Tensor | None = None, **arguments: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Predicts the gradients of the query, key and value, but not of pse or the sink."""
    call = _Call.of({**arguments, "scale": scale_value})
    d_query, d_key, d_value = map(torch.zeros_like, (call.query, call.key, call.value))
    for rows, columns, attention in call.sequences():
        out = None if attention_in is None else call.by_head(attention_in)[:, :, rows]
        gradients = attention.backward(call.by_head(dy)[:, :, rows], out)
        call.by_head(d_query)[:, :, rows] = gradients.query
        call.by_head(d_key, keys=True)[:, :, columns] = gradients.key
        call.by_head(d_value, keys=True)[:, :, columns] = gradients.value
    return d_query, d_key, d_value


REFERENCES: dict[str, Callable[..., Any]] = {
    "npu.npu_fusion_attention": fusion_attention,
    "npu.npu_fusion_attention_grad": fusion_attention_grad,
    # What scaled_dot_product_attention runs before the Ascend 950
    "npu.npu_fusion_attention_v3": fusion_attention,
    "npu.npu_fusion_attention_grad_v3": fusion_attention_grad,
}

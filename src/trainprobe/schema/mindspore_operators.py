"""MindSpore's kernels under the names of their `aten` counterparts, so that one engine reads both.

A Signature has the counterpart as its name and the kernel as its overload.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from trainprobe.schema.records import COLLECTIVE, POINTWISE, RANDOM, REDUCTION, VIEW

SCRATCH = "_"  # a result that may be uninitialised

# Kernels: counterpart, the kernel's arguments in its own order, and after `>` its results.
# `name=word` is implied by the kernel. `name!` is updated, `name~` overwritten, `name?` not read.
_VIEWS = """
Reshape View: view self size
Flatten ViewAs: view self
Transpose TransposeView: permute self dims
TransposeExtView: transpose self dim0 dim1
TExt: t self
BroadcastTo BroadcastToView: expand self size
ExpandAs: expand self
Squeeze: squeeze self dim
ExpandDims ExpandDimsView: unsqueeze self dim
StridedSlice Slice: slice self
__getitem__: slice self index
SliceExt SliceExtView: slice self dim start end step
Narrow NarrowView: narrow self dim start length
SelectExt SelectExtView: select self dim index
Split: split self dim chunks
SplitTensor SplitTensorView: split self split_size dim
SplitWithSize SplitWithSizeView: split_with_sizes self split_sizes dim
Chunk ChunkView: split self chunks dim
Unstack UnstackExtView: unbind self dim
Diagonal DiagonalView: diagonal self offset dim1 dim2
StopGradient InplaceStopGradient: detach self
Depend Load HookBackward InsertGradientOf CellBackwardHook: alias self
"""
_POINTWISE = """
Add BiasAdd: add self other
AddExt AddScalar: add self other alpha
AddN: add tensors
Sub: sub self other
SubExt SubScalar: sub self other alpha
Mul Muls: mul self other
Div Divs RealDiv: div self other
DivMod DivMods: div self other rounding_mode
FloorDiv FloorDivScalar: floor_divide self other
Pow PowTensorScalar PowScalarTensor: pow self exponent
Maximum: maximum self other
Minimum: minimum self other
Equal: eq self other
NotEqual: ne self other
Greater: gt self other
GreaterEqual GreaterEqualScalar: ge self other
Less: lt self other
LessEqual: le self other
LogicalAnd: logical_and self other
LogicalOr: logical_or self other
LogicalNot: logical_not self
Select SelectV2: where condition self other
MaskedFill MaskedFillScalar: masked_fill self mask value
ClampScalar ClampTensor: clamp self min max
Addcmul AddcmulExt: addcmul self tensor1 tensor2 value
Addcdiv AddcdivExt: addcdiv self tensor1 tensor2 value
Lerp LerpScalar: lerp self end weight
Identity Clone Copy Contiguous TensorMove: clone self
Cast: _to_copy self dtype
ReLU: relu self
ReLU6: relu6 self
GeLU: gelu self approximate=tanh
GeluExt: gelu self approximate
SiLU: silu self
HSwish: hardswish self
HSigmoid: hardsigmoid self
Mish MishExt: mish self
Elu EluExt: elu self alpha
Softplus SoftplusExt: softplus self beta threshold
LeakyReLUExt: leaky_relu self negative_slope
IsFinite: isfinite self
IsNan: isnan self
ReluGrad: threshold_backward grad_output self
GeLUGrad: gelu_backward grad_output self result? approximate=tanh
GeluGradExt: gelu_backward grad_output self approximate
SiLUGrad: silu_backward grad_output self
TanhGrad: tanh_backward output grad_output
SigmoidGrad: sigmoid_backward output grad_output
Assign InplaceCopy: copy_ self~ src non_blocking
AssignAdd InplaceAddExt InplaceAddsExt: add_ self! other alpha
AssignSub InplaceSubExt InplaceSubScalar: sub_ self! other alpha
InplaceMul InplaceMuls: mul_ self! other
InplaceDiv InplaceDivs: div_ self! other
InplaceFillScalar InplaceFillTensor: fill_ self~ value
InplaceZero: zero_ self~
InplaceMaskedFillScalar InplaceMaskedFillTensor: masked_fill_ self! mask value
InplaceClampScalar InplaceClampTensor: clamp_ self! min max
InplaceReLU: relu_ self!
InplaceSiLU: silu_ self!
"""
# Of one argument, and spelt like their counterparts.
_UNARY = """Abs Neg Square Sqrt Rsqrt Reciprocal Exp Expm1 Log Log1p Log2 Log10 Tanh Sigmoid Erf
Erfc Sin Cos Sign Floor Ceil Trunc""".split()
_REDUCTIONS = """
ReduceSum: sum self dim keepdim
SumExt: sum self dim keepdim dtype
BiasAddGrad: sum self
ReduceMean: mean self dim keepdim
MeanExt: mean self dim keepdim dtype
ReduceMax: amax self dim keepdim
ReduceMin: amin self dim keepdim
Max: max self
Min: min self
MaxDim: max self dim keepdim > values indices
MinDim: min self dim keepdim > values indices
Argmax: argmax self dim
ArgMaxExt: argmax self dim keepdim
LogSumExp: logsumexp self dim keepdim
Var: var self dim correction keepdim
Std: std self dim correction keepdim
Norm LinalgVectorNorm: linalg_vector_norm self ord dim keepdim dtype
LpNormV2: linalg_vector_norm self ord dim keepdim
LpNorm: linalg_vector_norm self
"""
_RANDOM = """
Dropout: dropout input keep_prob seed0 seed1 > out mask
DropoutExt: dropout input p seed? offset? > out _
"""
_OTHERS = """
MatMul: mm self mat2 transpose_a transpose_b
BatchMatMul: bmm self mat2 transpose_a transpose_b
BatchMatMulExt: bmm self mat2
MatMulExt: matmul self other
Dense: linear input weight bias
Addmm: addmm self mat1 mat2 beta alpha
Baddbmm: baddbmm self batch1 batch2 beta alpha
Conv2D Conv3D: convolution input weight
Conv2DExt: convolution input weight bias stride padding dilation groups
Convolution: convolution input weight bias stride padding dilation transposed output_padding groups
ConvolutionGrad: convolution_backward grad_output input weight bias? > out0 out1 out2
MaxPool: max_pool2d self
AvgPool: avg_pool2d self
Softmax: _softmax self dim
LogSoftmax LogSoftmaxExt: _log_softmax self dim dtype
SoftmaxBackward: _softmax_backward_data grad_output output dim
LogSoftmaxGrad: _log_softmax_backward_data output grad_output dim
LayerNorm: native_layer_norm input weight bias norm_axis params_axis eps > out0 out1 variance
LayerNormExt: native_layer_norm input normalized_shape weight bias eps > out0 out1 out2
LayerNormGrad: native_layer_norm_backward input grad_out variance mean weight norm_axis params_axis
BatchNormGrad: native_batch_norm_backward grad_out input weight save_mean save_invstd reserve?
UnsortedSegmentSum: embedding_dense_backward grad_output indices num_weights
LayerNormGradExt: native_layer_norm_backward grad_out input normalized_shape mean rstd weight bias
BatchNorm: native_batch_norm input weight bias running_mean! running_var! training eps momentum \
> out0 _ _ out1 variance
BatchNormExt: native_batch_norm input weight bias running_mean! running_var! training momentum eps
GroupNorm: native_group_norm input group weight bias eps
GroupNormGrad: native_group_norm_backward grad_out input mean rstd weight group
RmsNorm: _fused_rms_norm input weight eps
RmsNormGrad: _fused_rms_norm_backward grad_out input rstd weight
Gather: index_select self index dim batch_dims
IndexSelect: index_select self dim index
GatherD: gather self dim index
GatherDGradV2: scatter_add self? dim index src
Embedding: embedding indices weight padding_idx max_norm norm_type scale_grad_by_freq
EmbeddingDenseBackward: embedding_dense_backward grad_output indices num_weights padding_idx
Index InnerIndex GatherNd: index self indices
TensorScatterUpdate: index_put self indices values
__setitem__: index_put_ self! indices values
Concat: cat tensors dim
Stack StackExt: stack tensors dim
Tile: repeat self repeats
Tril TrilExt: tril self diagonal
Triu: triu self diagonal
ConstantPadND: constant_pad_nd self pad value
CumSum: cumsum self dim
CumsumExt: cumsum self dim dtype
TopK TopkExt: topk self k dim largest sorted > values indices
SortExt: sort self dim descending stable > values indices
NLLLoss: nll_loss_forward self target weight reduction ignore_index > output total_weight
NLLLossGrad: nll_loss_backward self grad_output target weight total_weight reduction ignore_index
MSELossExt: mse_loss self target reduction
Ones: ones size dtype
Zeros: zeros size dtype
FillScalar FillTensor FillV2: full size fill_value dtype
OnesLike OnesLikeExt: ones_like self? dtype
ZerosLike ZerosLikeExt: zeros_like self? dtype
Empty: empty size dtype > _
EmptyLike: empty_like self? dtype > _
NewEmpty: new_empty self? size dtype > _
Arange: arange start end step dtype
AdamW: _fused_adamw_ self! exp_avgs! exp_avg_sqs! max_exp_avg_sqs grads state_steps lr beta1 beta2 \
weight_decay eps amsgrad maximize
AdamWeightDecay: _fused_adamw_ self! exp_avgs! exp_avg_sqs! lr beta1 beta2 eps weight_decay grads
Adam: _fused_adam_ self! exp_avgs! exp_avg_sqs! beta1_power beta2_power lr beta1 beta2 eps grads
SGD: _fused_sgd_ self! grads lr momentum_buffer! momentum is_first_step!
ApplyMomentum: _fused_sgd_ self! momentum_buffer! lr grads momentum
"""
# In c10d's namespace, each named for its Transfer's pattern. `peer` counts within the group.
_COLLECTIVES = """
AllReduce: all_reduce input
InnerCommAllReduce: all_reduce input reduce_op group
DistCommAllReduce: all_reduce_ input! reduce_op group async_op
AllGather: all_gather input
InnerCommAllGather: all_gather input group_size group
DistCommAllGather DistCommAllGatherIntoTensor: all_gather_ output~ input group_size group async_op
ReduceScatter: reduce_scatter input
InnerCommReduceScatter: reduce_scatter input group_size reduce_op group
DistCommReduceScatter DistCommReduceScatterTensor: reduce_scatter_ output~ input group_size \
reduce_op group async_op
Broadcast: broadcast input
DistCommBroadcast: broadcast_ input! peer own_rank group async_op
AlltoAll: all_to_all input
DistCommAllToAllVSingle: all_to_all_ output~ input group
Send: send input > _
InnerCommIsend DistCommIsend: send input peer group tag > _
Receive: recv input?
InnerCommIrecv: recv tag peer size group dtype
DistCommIrecv: recv_ input~ tag peer group
Barrier: barrier > _
DistCommBarrier: barrier group async_op > _
"""
# Backward kernels that a dispatch mode misses, by forward kernel: counterpart, and the forward
# call's tensors that it reads after the incoming gradient, as `name` or `name=forward name`.
_GRADIENTS = """
BiasAdd: sum self
Softmax: _softmax_backward_data grad_output output=out
LogSoftmax: _log_softmax_backward_data grad_output output=out
LayerNorm: native_layer_norm_backward grad_out input mean=out1 rstd=out2 weight bias
BatchNorm: native_batch_norm_backward grad_out input weight running_mean running_var \
save_mean=out1 save_invstd=out2
Conv2D Conv3D: convolution_backward grad_output input weight
MaxPool: max_pool2d_with_indices_backward grad_output
AvgPool: avg_pool2d_backward grad_output
Gather: embedding_dense_backward grad_output indices=index
Dropout: native_dropout_backward grad_output mask
StridedSlice Slice SliceExtView NarrowView: slice_backward grad_output
SelectView SelectExtView: select_backward grad_output
"""
_WRITES_FIRST = re.compile(r"Inplace|Apply|SparseApply|FusedSparse|Scatter(Nd)?(Add|Sub|Update)$")
_DRAWS = re.compile(r"Rand|Normal$|Normal[FT]|Uniform|Bernoulli|Multinomial|Dropout(?!Grad)")
_ATTRIBUTES = {"op": "reduce_op", "sr_tag": "tag", "p": "ord", "axis": "dim"}
_ATTRIBUTES |= dict.fromkeys(("root_rank", "dest_rank", "src_rank"), "peer")
# Arguments that kernels take as numbers, with PyTorch's word for each.
CODES: dict[str, Sequence[Any]] = {
    "reduction": (2, 1, 0),  # MindSpore counts sum, mean, none
    "approximate": ("none", "tanh"),
}


class Operator(NamedTuple):
    kernel: str
    name: str  # "aten.add", or "mindspore.Kernel" where there is no counterpart
    parameters: tuple[str, ...] = ()  # in the kernel's order; further ones are "input3" and so on
    implied: Mapping[str, str] = {}
    results: tuple[str, ...] = ()  # none: "out", or "out0" and so on
    traits: int = 0
    written: frozenset[str] = frozenset()
    unread: frozenset[str] = frozenset()

    def parameter(self, position: int) -> str:
        return self.parameters[position] if position < len(self.parameters) else f"input{position}"

    def result(self, position: int, count: int) -> str:
        if position < len(self.results):
            return self.results[position]
        return "out" if count == 1 else f"out{position}"

    def arguments(self, given: Sequence[Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
        """By name, with tensors in the counterpart's order. `attributes` are a primitive's."""
        named = {self.parameter(position): value for position, value in enumerate(given)}
        for first in "grad_output", "weight" if self.name == "aten.embedding" else "":
            if first in named:
                named = {first: named[first], **named}
        for name, value in attributes.items():
            named.setdefault(_ATTRIBUTES.get(name, name), value)
        for name, meanings in CODES.items():
            if type(code := named.get(name)) is int and 0 <= code < len(meanings):
                named[name] = meanings[code]
        if self.name == "aten.dropout" and isinstance(named.get("keep_prob"), float):
            named["p"] = round(1 - named.pop("keep_prob"), 7)
        return {**named, **self.implied}


def _rows(table: str) -> dict[str, list[str]]:
    lines = (line.split(": ") for line in table.strip().splitlines())
    return {kernel: words.split() for kernels, words in lines for kernel in kernels.split()}


def _operators(table: str, traits: int, namespace: str = "aten") -> dict[str, Operator]:
    found = {}
    for kernel, (name, *words) in _rows(table).items():
        given, _, results = " ".join(words).partition(">")
        marked = [word for word in given.split() if "=" not in word]
        unread = marked if traits & VIEW else [word for word in marked if word[-1] in "~?"]
        found[kernel] = Operator(
            kernel,
            f"{namespace}.{name}",
            tuple(word.rstrip("!~?") for word in marked),
            dict(word.split("=") for word in given.split() if "=" in word),
            tuple(results.split()),
            traits,
            frozenset(word[:-1] for word in marked if word[-1] in "!~"),
            frozenset(word.rstrip("~?") for word in unread),
        )
    return found


@cache
def _known() -> dict[str, Operator]:
    unary = "\n".join(f"{kernel}: {kernel.lower()} self" for kernel in _UNARY)
    return {
        **_operators(_VIEWS, VIEW),
        **_operators(_POINTWISE + unary, POINTWISE),
        **_operators(_REDUCTIONS, REDUCTION),
        **_operators(_RANDOM, RANDOM),
        **_operators(_OTHERS, 0),
        **_operators(_COLLECTIVES, COLLECTIVE, "c10d"),
    }


@cache
def operator_of(kernel: str) -> Operator:
    if known := _known().get(kernel):
        return known
    traits = RANDOM * bool(_DRAWS.search(kernel)) | COLLECTIVE * ("Comm" in kernel)
    written = frozenset(["input0"] if _WRITES_FIRST.match(kernel) else ())
    return Operator(kernel, f"mindspore.{kernel}", traits=traits, written=written)


@cache
def gradient_of(kernel: str) -> tuple[str, str, dict[str, str]] | None:
    """Of a forward kernel's backward: its name, its gradient argument, and what else it reads."""
    if kernel not in (rows := _rows(_GRADIENTS)):
        return None
    name, gradient, *others = rows[kernel]
    return f"aten.{name}", gradient, {w.split("=")[0]: w.split("=")[-1] for w in others}

"""Reductions, scans and searches, matrix products and linear algebra."""

from trainprobe.operators.entry import EXACT, NARROW_SUM, NOT_UNIQUE, WIDE_SUM, Op, Role
from trainprobe.operators.rules import elementwise, summing

REDUCTIONS = [
    Op("mean", summing.averages, WIDE_SUM, Role.SUM,
       mindspore="ReduceMean: self dim keepdim; MeanExt: self dim keepdim dtype"),
    Op("logsumexp", summing.log_softmax, roles=Role.TAKES_LOGITS,
       mindspore="LogSumExp: self dim keepdim"),
    Op("amax", elementwise.moves, EXACT, Role.EXTREMUM, mindspore="ReduceMax: self dim keepdim"),
    Op("amin", elementwise.moves, EXACT, Role.EXTREMUM, mindspore="ReduceMin: self dim keepdim"),
    Op("max", elementwise.moves, EXACT, Role.CHOOSES,
       mindspore="Max: self; MaxDim: self dim keepdim > values indices"),
    Op("min", elementwise.moves, EXACT, Role.CHOOSES,
       mindspore="Min: self; MinDim: self dim keepdim > values indices"),
    Op("linalg_vector_norm", summing.norm, WIDE_SUM,
       mindspore="Norm LinalgVectorNorm: self ord dim keepdim dtype; "
                 "LpNormV2: self ord dim keepdim; "
                 "LpNorm: self"),
    Op("norm", summing.norm, WIDE_SUM),
    Op("std", summing.norm, mindspore="Std: self dim correction keepdim"),
    Op("std_mean var_mean", summing.norm),
    Op("var", summing.norm, mindspore="Var: self dim correction keepdim"),
    Op("nansum", summing.sums, WIDE_SUM),
    Op("sum", summing.sums, WIDE_SUM, Role.SUM,
       mindspore="ReduceSum: self dim keepdim; SumExt: self dim keepdim dtype; BiasAddGrad: self",
       backward_of="BiasAdd: self"),
    Op("trace", summing.sums),
    Op("all aminmax any count_nonzero", check=EXACT),
    Op("allclose equal is_nonzero _local_scalar_dense", roles=Role.NO_ARITHMETIC),
    Op("argmax", check=EXACT, roles=Role.CHOOSES,
       mindspore="Argmax: self dim; ArgMaxExt: self dim keepdim"),
    Op("argmin kthvalue median nanmedian", check=EXACT, roles=Role.CHOOSES),
    Op("mode", exemption=NOT_UNIQUE),
    Op("prod", check=NARROW_SUM, changed_gradient="self"),
]  # fmt: skip

SCANS = [
    Op("sort", elementwise.moves, EXACT, Role.CHOOSES | Role.RANKS,
       mindspore="SortExt: self dim descending stable > values indices"),
    Op("topk", elementwise.moves, EXACT, Role.CHOOSES | Role.RANKS,
       mindspore="TopK TopkExt: self k dim largest sorted > values indices"),
    Op("cumsum", summing.running_sum, NARROW_SUM,
       mindspore="CumSum: self dim; CumsumExt: self dim dtype"),
    Op("histc", elementwise.steps, NARROW_SUM),
    Op("bincount", check=NARROW_SUM, roles=Role.DATA_SHAPED),
    Op("bucketize isin searchsorted", check=EXACT),
    Op("cummax cummin", check=EXACT, roles=Role.CHOOSES),
    Op("cumprod", check=NARROW_SUM, changed_gradient="self"),
    Op("logcumsumexp segment_reduce", check=NARROW_SUM),
    Op("nonzero", check=EXACT, roles=Role.DATA_SHAPED),
    Op("nonzero_numpy nonzero_static _unique unique unique_consecutive unique_dim "
       "unique_dim_consecutive", roles=Role.DATA_SHAPED),
    Op("_unique2", roles=Role.DATA_SHAPED, unique=("out0",)),
]  # fmt: skip

MATRICES = [
    Op("addmm", summing.matrix_product, WIDE_SUM, Role.MATRIX_PRODUCT,
       mindspore="Addmm: self mat1 mat2 beta alpha"),
    Op("addmv dot mv", summing.matrix_product, WIDE_SUM, Role.MATRIX_PRODUCT),
    Op("baddbmm", summing.matrix_product, WIDE_SUM, Role.MATRIX_PRODUCT,
       mindspore="Baddbmm: self batch1 batch2 beta alpha"),
    Op("bmm", summing.matrix_product, WIDE_SUM, Role.MATRIX_PRODUCT,
       mindspore="BatchMatMul: self mat2 transpose_a transpose_b; BatchMatMulExt: self mat2"),
    Op("_grouped_mm", summing.matrix_product, roles=Role.MATRIX_PRODUCT | Role.PARTLY_WRITTEN),
    Op("_scaled_mm", summing.matrix_product, roles=Role.MATRIX_PRODUCT),
    Op("linear", summing.matrix_product, WIDE_SUM, Role.MATRIX_PRODUCT,
       mindspore="Dense: input weight bias"),
    Op("matmul", summing.matrix_product, WIDE_SUM, Role.MATRIX_PRODUCT,
       mindspore="MatMulExt: self other"),
    Op("matmul_backward", summing.matrix_product, WIDE_SUM),
    Op("mm", summing.matrix_product, WIDE_SUM, Role.MATRIX_PRODUCT,
       mindspore="MatMul: self mat2 transpose_a transpose_b"),
    Op("addbmm", check=NARROW_SUM),
    Op("geqrf linalg_eig linalg_ldl_factor_ex linalg_lu linalg_lu_factor_ex", exemption=NOT_UNIQUE),
    Op("_linalg_det _linalg_solve_ex", unique=("result",)),
    Op("_linalg_eigh", unique=("eigenvalues",), asks_for_others="compute_v"),
    Op("linalg_lstsq", unique=("solution",)),
    Op("_linalg_slogdet", unique=("sign", "logabsdet")),
    Op("_linalg_svd", unique=("S",), asks_for_others="compute_uv"),
    Op("vdot", check=WIDE_SUM),
]  # fmt: skip

"""The schemas of the Ascend operators that have references, as torch-npu 2.14.0 declares them.

Each is ready for `torch.library.Library("npu", "FRAGMENT").define`.
"""

SCHEMAS = {
    "npu_fusion_attention": (
        "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str "
        "input_layout, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, "
        "float scale=1., float keep_prob=1., int pre_tockens=2147483647, int "
        "next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, int[]? "
        "actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool "
        'gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None, '
        "Tensor? dropout_mask=None, int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor,"
        " int, int, int)"
    ),
    "npu_fusion_attention_grad": (
        "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int "
        "head_num, str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? "
        "atten_mask=None, Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? "
        "softmax_in=None, Tensor? attention_in=None, float scale_value=1., float keep_prob=1., "
        "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int "
        "seed=0, int offset=0, int numels=0, int[]? prefix=None, int[]? actual_seq_qlen=None, "
        "int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool "
        'sync=False, str softmax_layout="", Tensor? sink=None) -> (Tensor, Tensor, Tensor, '
        "Tensor, Tensor)"
    ),
    "npu_fusion_attention_v3": (
        "npu_fusion_attention_v3(Tensor query, Tensor key, Tensor value, int head_num, str "
        "input_layout, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, "
        "float scale=1., float keep_prob=1., int pre_tockens=2147483647, int "
        "next_tockens=2147483647, int inner_precise=0, SymInt[]? prefix=None, Tensor? "
        "actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, int sparse_mode=0, bool "
        'gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None) -> '
        "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    "npu_fusion_attention_grad_v3": (
        "npu_fusion_attention_grad_v3(Tensor query, Tensor key, Tensor value, Tensor dy, int "
        "head_num, str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? "
        "atten_mask=None, Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? "
        "softmax_in=None, Tensor? attention_in=None, float scale_value=1., float keep_prob=1., "
        "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, Tensor? "
        "seed=None, Tensor? offset=None, SymInt[]? prefix=None, Tensor? actual_seq_qlen=None, "
        "Tensor? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool "
        'sync=False, str softmax_layout="", Tensor? sink=None) -> (Tensor, Tensor, Tensor, '
        "Tensor, Tensor)"
    ),
    "npu_rms_norm": (
        "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)"
    ),
    "npu_rms_norm_backward": (
        "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, "
        "Tensor)"
    ),
    "npu_add_rms_norm": (
        "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, "
        "Tensor, Tensor)"
    ),
    "npu_rotary_mul": (
        "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? "
        "rotate=None) -> Tensor"
    ),
    "npu_rotary_mul_backward": (
        "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, str "
        "rotary_mode='half') -> (Tensor, Tensor, Tensor)"
    ),
    "npu_swiglu": ("npu_swiglu(Tensor self, int dim=-1) -> Tensor"),
    "npu_swiglu_backward": (
        "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor"
    ),
    "fast_gelu": ("fast_gelu(Tensor self) -> Tensor"),
    "npu_fast_gelu": ("npu_fast_gelu(Tensor self) -> Tensor"),
    "npu_fast_gelu_backward": ("npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor"),
    "npu_scaled_masked_softmax": (
        "npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool "
        "fixed_triu_mask=False) -> Tensor"
    ),
    "npu_scaled_masked_softmax_backward": (
        "npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, Scalar scale, "
        "bool fixed_triu_mask) -> Tensor"
    ),
    "npu_apply_adam": (
        "npu_apply_adam(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar beta1, Scalar "
        "beta2, Scalar epsilon, Tensor grad, bool? use_locking, bool? use_nesterov) -> (Tensor, "
        "Tensor, Tensor)"
    ),
    "npu_apply_adam.out": (
        "npu_apply_adam.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar beta1, "
        "Scalar beta2, Scalar epsilon, Tensor grad, bool? use_locking, bool? use_nesterov, *, "
        "Tensor(a!) var, Tensor(b!) m, Tensor(c!) v) -> (Tensor(a!), Tensor(b!), Tensor(c!))"
    ),
    "npu_apply_adam_w": (
        "npu_apply_adam_w(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay,"
        " Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, Tensor? max_grad_norm, bool? "
        "amsgrad, bool? maximize) -> (Tensor, Tensor, Tensor)"
    ),
    "npu_apply_adam_w.out": (
        "npu_apply_adam_w.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar "
        "weight_decay, Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, Tensor? "
        "max_grad_norm, bool? amsgrad, bool? maximize, *, Tensor(a!) var, Tensor(b!) m, "
        "Tensor(c!) v) -> (Tensor(a!), Tensor(b!), Tensor(c!))"
    ),
}

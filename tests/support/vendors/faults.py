"""A fault in each fused kernel. This imports no stand-in."""

ATTENTION, NORM = "model.layers.0.self_attn", "model.layers.0.input_layernorm"
LAST_ATTENTION = "model.layers.1.self_attn"
SHORTCUT = "resnet.encoder.stages.1.layers.0.shortcut"

# By model, dtype and stack: the kernel, which of its results is wrong, and the module to be blamed.
FAULTS = {
    ("llama", "bfloat16", "ascend"): [
        ("matmul_backward", 0, "lm_head"),
        ("matmul_backward", 1, f"{ATTENTION}.q_proj"),
        ("npu_fusion_attention_v3", 0, ATTENTION),
        ("npu_fusion_attention_grad_v3", 1, LAST_ATTENTION),
    ],
    ("llama", "bfloat16", "fused ascend"): [
        ("npu_fusion_attention", 0, ATTENTION),
        ("npu_fusion_attention_grad", 0, LAST_ATTENTION),
        ("npu_rms_norm", 0, NORM),
        ("npu_rms_norm_backward", 0, "model.norm"),
        ("npu_rotary_mul", 0, ATTENTION),
        ("npu_rotary_mul_backward", 0, LAST_ATTENTION),
        ("npu_swiglu", 0, "model.layers.0.mlp"),
        ("npu_swiglu_backward", 0, "model.layers.1.mlp"),
    ],
    ("llama", "bfloat16", "cuda"): [
        ("_scaled_dot_product_flash_attention", 0, ATTENTION),
        ("_scaled_dot_product_flash_attention_backward", 2, LAST_ATTENTION),
    ],
    ("llama", "bfloat16", "flash-attn"): [
        ("_flash_attn_forward", 0, ATTENTION),
        ("_flash_attn_backward", 1, LAST_ATTENTION),
    ],
    ("llama", "bfloat16", "transformer engine"): [
        ("EngineRMSNorm", 0, NORM),
        ("EngineRMSNorm_backward", 0, "model.norm"),
        ("FusedAttnFunc", 0, ATTENTION),
        ("FusedAttnFunc_backward", 0, LAST_ATTENTION),
    ],
    ("resnet", "float32", "ascend"): [
        ("convolution_backward", 0, f"{SHORTCUT}.convolution"),
        ("native_batch_norm", 0, "resnet.embedder.embedder.normalization"),
        ("native_batch_norm_backward", 0, f"{SHORTCUT}.normalization"),
        ("max_pool2d_with_indices_backward", 0, "resnet.embedder.pooler"),
    ],
    ("resnet", "float32", "cuda"): [("cudnn_batch_norm_backward", 0, f"{SHORTCUT}.normalization")],
}
# Behind ReLUs in TF32, gradients are 3% apart. In bf16, 1% to 3%.
FACTORS = {"llama": 1.5, "resnet": 1.2}

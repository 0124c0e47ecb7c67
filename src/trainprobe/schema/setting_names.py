"""What the name of an environment variable or a hyperparameter says about its effect."""

import re

# These choose kernels, number formats or the order of sums.
_DECISIVE = """
    NVIDIA_TF32_OVERRIDE TORCH_ALLOW_TF32_CUBLAS_OVERRIDE HIPBLASLT_ALLOW_TF32 TRITON_F32_DEFAULT
    CUBLAS_WORKSPACE_CONFIG TORCH_BLAS_PREFER_CUBLASLT TORCH_CUDNN_V8_API_DISABLED
    FLASH_ATTENTION_DETERMINISTIC NVTE_ALLOW_NONDETERMINISTIC_ALGO NVTE_FLASH_ATTN NVTE_FUSED_ATTN
    NVTE_APPLY_QK_LAYER_SCALING NCCL_DETERMINISTIC NCCL_ALGO HCCL_DETERMINISTIC HCCL_ALGO
    LCCL_DETERMINISTIC CLOSE_MATMUL_K_SHIFT ATB_MATMUL_SHUFFLE_K_ENABLE ATB_LLM_LCOC_ENABLE
    INF_NAN_MODE_ENABLE INF_NAN_MODE_FORCE_DISABLE ACL_PRECISION_MODE ACL_OP_SELECT_IMPL_MODE
    MS_ASCEND_CHECK_OVERFLOW_MODE ONEDNN_DEFAULT_FPMATH_MODE DNNL_DEFAULT_FPMATH_MODE MKL_CBWR
    ACCELERATE_MIXED_PRECISION PL_GLOBAL_SEED XLA_USE_BF16 XLA_DOWNCAST_BF16
""".split()
# These change results only through timing, threads or the choice of hardware.
_INDIRECT = """
    PYTHONHASHSEED OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS ATEN_CPU_CAPABILITY
    ONEDNN_MAX_CPU_ISA MKL_ENABLE_INSTRUCTIONS CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES
    ROCR_VISIBLE_DEVICES ASCEND_RT_VISIBLE_DEVICES CUDA_LAUNCH_BLOCKING ASCEND_LAUNCH_BLOCKING
    CUDA_DEVICE_MAX_CONNECTIONS NCCL_PROTO NCCL_NVLS_ENABLE NCCL_COLLNET_ENABLE NCCL_P2P_DISABLE
    NCCL_IB_DISABLE HCCL_INTRA_ROCE_ENABLE HCCL_INTRA_PCIE_ENABLE HCCL_OP_EXPANSION_MODE
    HCCL_BUFFSIZE TASK_QUEUE_ENABLE COMBINED_ENABLE MULTI_STREAM_MEMORY_REUSE
    PYTORCH_NO_CUDA_MEMORY_CACHING PYTORCH_NO_NPU_MEMORY_CACHING TORCHDYNAMO_DISABLE
    TORCH_COMPILE_DISABLE PYTORCH_JIT PYTORCH_ENABLE_MPS_FALLBACK
""".split()
# The only variables that are ever kept or shown, and whether each is decisive.
VARIABLES = dict.fromkeys(_INDIRECT, False) | dict.fromkeys(_DECISIVE, True)

# Where results go, what they are called and how ranks meet: two honest reruns differ in these.
_BOOKKEEPING = re.compile(
    r"(^|_)(wandb|tensorboard|mlflow|comet|swanlab|neptune|rdzv|logger|logging|logdir|outdir)(_|$)"
    r"|(^|_)(out|output|outputs|save|log|logs|result|results|work|run|exp|experiment|dump|cache|tmp"
    r"|default_root|default_local|job|tb|trace|profile|report|metrics)"
    r"_(dir|directory|path|folder|file|root|to)$"
    r"|(^|_)(run|exp|experiment|job|project|trial|hub_model)_?(name|id)$"
    r"|(^|_)(save|log|output)_(name|prefix)$|(^|_)(dist_url|dist_init_addr|dirpath)$"
    r"|(^|_)(master_addr|master_ip|main_process_ip|port|hostfile|local_rank|node_rank|machine_rank"
    r"|log_level|log_interval|log_every|log_freq|print_freq|save_total_limit)$"
    r"|^(o|out|output|save|log|folder|name|tag|tags|comment|notes|project|verbose|quiet|overwrite"
    r"|host|workdir|savedir|exp|experiment)$"
)
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_SEPARATORS = re.compile(r"[\W_]+")


def words_of(name: str) -> str:
    """`--learning-rate`, `learningRate` and `LEARNING_RATE` as `learning_rate`."""
    return _SEPARATORS.sub("_", _WORD_START.sub("_", name)).strip("_").lower()


def is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.search(words_of(name)))

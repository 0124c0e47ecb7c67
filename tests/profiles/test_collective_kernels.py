"""Which GPU kernels communicate, by the names that their libraries give them."""

import json

import pytest

from support.captures import profile, span
from trainprobe.formats.profiles.collective_kernels import collective_of

NAMES = {
    "allreduce": [
        "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
        "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(float*)",
        "void vllm::cross_device_reduce_1stage<half, 8>(vllm::RankData*)",
        "void sglang::cross_device_reduce_2stage<half, 8>(sglang::RankData*)",
        "_ZN5aiter26cross_device_reduce_2stageIDF16bLi8EEEvPNS_8RankDataE",
        "void quickreduce::allreduce_prototype_twoshot<Codec, half>(half const*)",
        "void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 4>(AllReduceParams)",
        "std::enable_if<(8>0), void>::type ar_fusion::allreduce_fusion_kernel_twoshot_sync<8>()",
        "void mscclpp::collective::allreduceNvls<float>(float*)",
        "void userbuffers_fp16_sum_inplace_gpu_mc<8>(int)",
    ],
    "allgather": ["_multimem_all_gather_kernel", "void userbuffers_fp16_sum_inplace_gpu_rw_ag<8>"],
    "reducescatter": [
        "void aiter::reduce_scatter_cross_device_store<bf16, 8>(aiter::RankData*)",
        "void userbuffers_fp16_sum_inplace_gpu_rr_rs_oop<8>(int)",
    ],
    "alltoall": [
        "void deep_ep::intranode::dispatch<8, 768, 8192>(int4*)",
        "void deep_ep::internode_ll::combine<false, 7168, 9>(void*)",
        "void tensorrt_llm::kernels::moe_alltoall::moeA2ADispatchKernel<4>(int const*)",
        "flashinfer::trtllm_alltoall::moeAllToAllKernel(MoeEpWorldInfo)",
    ],
    "barrier": ["c10d::symmetric_memory::barrier_kernel(unsigned int**, int)"],
    "other": [
        "void rcclGenericKernel<1, false>(ncclDevKernelArgsStorage<4096ul>)",
        "mscclKernel_Sum_half_Simple_false(ncclDevComm*, mscclAlgo*, mscclWork*)",
    ],
    "": [
        "void at::native::reduce_kernel<512, 1, ReduceOp<float>>(ReduceOp<float>)",
        "void at::native::_scatter_gather_elementwise_kernel<128, 4>(int)",
        "void at::native::vectorized_gather_kernel<16, long>(char*)",
        "void flash::flash_fwd_splitkv_combine_kernel<flash::Allreduce<4>>(Params)",
        "void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)",
        "triton_poi_fused_all_reduce_add_0",
        "void block_all_reduce_sum_kernel<256>(float*)",
        "small_gather_kernel",
        "gemm_allreduce_kernel",
    ],
}


@pytest.mark.parametrize(("kind", "name"), [(k, name) for k in NAMES for name in NAMES[k]])
def test_a_kernels_name_gives_its_collective(kind, name):
    assert collective_of(name) == kind


def test_a_custom_all_reduce_makes_a_job_communication_bound(tmp_path):
    events = [
        span("kernel", "gemm", 0, 1000),
        span("kernel", NAMES["allreduce"][1], 1000, 4000),
        span("kernel", NAMES["allreduce"][2], 5000, 4000),
    ]
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": events}))
    data = profile(tmp_path)
    assert (data["status"], data["step"]["exposed_communication_us"]) == (
        "communication-bound",
        8000,
    )
    assert list(data["ranks"][0]["communication"]["collective"]["types"]) == ["allreduce"]

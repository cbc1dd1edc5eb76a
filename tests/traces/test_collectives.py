import pytest

from gpumond.traces.collectives import is_collective

COLLECTIVES = """
ncclDevKernel_Generic_1(ncclDevKernelArgsStorage<4096ul>) [clone .kd]
ncclAllReduceRingLLKernel_sum_f32(ncclColl)
void rcclGenericKernel<2, false>(ncclDevKernelArgsStorage<4096ul>)
mscclKernel_Sum_half_Simple_false(ncclDevComm*, mscclAlgo*, mscclWork*)
void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)
void rdxn_on_stream_kernel<float, (rdxn_ops_t)0>(int, float*)
nvshmemi_signal_wait_until_on_stream_kernel(unsigned long volatile*, int, unsigned long)
void deep_ep::intranode::dispatch<8, 768, 8192>(int4*)
void deep_ep::legacy::internode_ll::combine<false, 7168>(void*)
void deep_ep::elastic::hybrid_dispatch_impl<true>(void*)
_ZN7deep_ep9intranode8dispatchILi8EEEvP4int4
void (anonymous namespace)::multimem_all_gather_kernel<16>(char*)
void <unnamed>::two_shot_all_reduce_kernel_inplace<float, 16, 8>(float**)
_ZN12_GLOBAL__N_126one_shot_all_reduce_kernelIfLi16EEEvPPT_
c10d::symmetric_memory::barrier_kernel(unsigned int**, int, int, int, unsigned long)
c10d::nvshmem_extension::allToAllV(void*, void*, long*, unsigned long, int)
void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)
void quickreduce::allreduce_prototype_twoshot<quickreduce::AllReduceTwoshot<half>, half>(half*)
"""
COMPUTE = """
void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float>>(at::native::ReduceOp<float>)
void cub::DeviceReduceKernel<cub::DeviceReducePolicy<float>>(float*)
triton_poi_fused_all_reduce_wait_tensor_0
triton_red_fused_one_shot_all_reduce_1
void at::native::vectorized_gather_kernel<16, long>(char*)
void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)
void deep_ep::elastic::combine_reduce_epilogue_impl<true>(void*)
void deep_gemm::sm90_fp8_gemm_1d2d_impl<7168u>(float*)
void nvshmemi_init_array_kernel<long>(long*, int, long)
void vllm::moe::moe_sum_kernel<float, 2>(float*)
scale<vllm::cross_device_reduce_1stage>(float*)
void pack(ncclDevComm*)
barrier_kernel(int*, int)
nccl_buffer_cast_kernel
"""


@pytest.mark.parametrize(
    ("names", "expected"), [(COLLECTIVES, True), (COMPUTE, False)], ids=["yes", "no"]
)
def test_a_kernel_is_known_by_its_function(names, expected):
    assert [n for n in names.strip().splitlines() if is_collective(n) != expected] == []

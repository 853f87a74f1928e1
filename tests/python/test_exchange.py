"""memplan.runtime's arrays in other libraries, with no copy."""

import types

import numpy as np
import pytest
import torch
from memplan import MemplanError
from memplan.runtime import BufferManager, Device, DeviceArray, DType, Stream, from_dlpack

HOST_SOURCE = """
void add_one(tvm::ffi::TensorView x) {
  for (int i = 0; i < x.size(0); ++i) static_cast<float*>(x.data_ptr())[i] += 1;
}
tvm::ffi::Tensor make_like(tvm::ffi::TensorView x) {
  return tvm::ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
}
int64_t describe(DLDataType t, DLDevice d) { return t.code * 10000 + t.bits * 100 + d.device_type * 10 + d.device_id; }
"""
CUDA_SOURCE = """
__global__ void twice(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }
int64_t stream_of(tvm::ffi::TensorView x) { return (int64_t)TVMFFIEnvGetStream(kDLCUDA, x.device().device_id); }
tvm::ffi::Tensor doubled(tvm::ffi::TensorView x) {
  auto y = tvm::ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
  twice<<<1, x.size(0), 0, (cudaStream_t)stream_of(x)>>>((float*)x.data_ptr(), (float*)y.data_ptr());
  return y;
}
"""


def inline_module(name, **sources):
    from tvm_ffi import cpp

    return cpp.load_inline(name, build_directory=name, **sources)


def test_host_arrays_are_shared_with_numpy_and_torch():
    array = DeviceArray((2, 3), "float32", "cpu").copy_from(np.zeros((2, 3), np.float32))
    theirs, tensor = np.from_dlpack(array), torch.from_dlpack(array)
    assert theirs.ctypes.data == tensor.data_ptr() == array.ptr != np.from_dlpack(array, copy=True).ctypes.data
    with pytest.raises(MemplanError, match="no stream"):
        array.__tvm_ffi_env_stream__()
    array.free()
    tensor += 1
    assert theirs.sum() == 6 and from_dlpack(tensor[1]).ptr == from_dlpack(theirs.__dlpack__()).ptr + 12
    theirs.flags.writeable = False
    assert not np.from_dlpack(from_dlpack(theirs)).flags.writeable


@pytest.mark.libraries
def test_a_tvm_ffi_function_takes_arrays_dtypes_and_devices():
    module = inline_module("host", cpp_sources=HOST_SOURCE, functions=["add_one", "make_like", "describe"])
    array = DeviceArray(4, "float32", "cpu").copy_from(np.arange(4, dtype=np.float32))
    module.add_one(array)
    assert array.numpy().tolist() == [1, 2, 3, 4]
    made = module.make_like(array)
    assert isinstance(made, DeviceArray) and made.shape == (4,)
    del made
    assert [module.describe(DType("bfloat16"), Device(name)) for name in ("cpu", "cuda:1", "pinned")] == [
        41610,
        41621,
        41630,
    ]


@pytest.mark.gpu
def test_gpu_arrays_are_shared_with_torch_and_cupy_in_stream_order():
    cupy = pytest.importorskip("cupy")
    manager = BufferManager(stream := Stream())
    source = manager.copy_from(np.arange(1000, dtype=np.float32), "pinned")
    for share in (torch.from_dlpack, cupy.from_dlpack, cupy.asarray):
        manager.zero(array := manager.allocate(1000))
        stream._delay(50_000)
        manager.copy(source, array)
        theirs = share(array)
        assert float(theirs.sum()) == 499_500 and from_dlpack(theirs).ptr == array.ptr
    assert from_dlpack(types.SimpleNamespace(__cuda_array_interface__=theirs.__cuda_array_interface__)).ptr == array.ptr
    assert source.__dlpack_device__() == (3, 0) and np.from_dlpack(source).ctypes.data == source.ptr
    assert torch.from_dlpack(source).data_ptr() == source.ptr
    assert np.from_dlpack(array, device="cpu").sum() == 499_500


@pytest.mark.gpu
def test_a_tvm_ffi_kernel_runs_on_our_stream_and_allocates_from_our_pool():
    module = inline_module("device", cuda_sources=CUDA_SOURCE, functions=["stream_of", "doubled"])
    manager = BufferManager(stream := Stream())
    array = manager.copy_from(np.arange(256, dtype=np.float32))
    before = manager.pool.used
    with stream:
        stream._delay(50_000)
        assert module.stream_of(array) == array.__tvm_ffi_env_stream__() == stream.ptr
        result = module.doubled(array)
    assert manager.pool.used == before + 1024 and result.numpy()[-1] == 510
    result.free()
    assert manager.pool.used == before

"""memplan.runtime's arrays and allocators, on the emulated device and on a GPU."""

import gc
import subprocess
import sys

import numpy as np
import pytest
import torch
from memplan import BadInput, Unsupported
from memplan.runtime import Arena, BufferManager, ChunkStore, DeviceArray, DeviceView, DType, Event, OutOfMemory, Stream

KINDS = ("gpu", "cpu", "pinned", "pinned_pool")
DTYPES = "float32 float64 float16 bfloat16 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool complex64 complex128 float8_e4m3fn float8_e5m2".split()  # noqa: SIM905


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def test_it_imports_no_torch_and_says_when_there_is_no_gpu():
    program = "import sys, memplan; memplan.runtime.Stream('emulated'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
    with pytest.raises(Unsupported, match="cuda:99"):
        DeviceArray(4, device="cuda:99")


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_survives_a_trip_between_any_two_kinds(device, name):
    manager, dtype = BufferManager(Stream(device)), getattr(torch, name)
    bits = torch.randint(2 if name == "bool" else 256, (3, 5 * dtype.itemsize), dtype=torch.uint8)
    for first in KINDS:
        for second in KINDS:
            array = manager.copy_from(manager.copy_from(bits.view(dtype), first), second)
            assert (array.dtype, array.shape) == (dtype, (3, 5)) and array.cast(name) is array
            assert torch.equal(array.copy_to(torch.empty(3, 5, dtype=dtype)).view(torch.uint8), bits)
            manager.zero(array)
            assert not array.copy_to(np.ones(bits.numel(), np.uint8)).any()


def test_an_array_grows_only_when_it_must_and_cannot_be_used_once_freed(device):
    with DeviceArray((4, 2), np.int32, device) as array:
        pointer = array.copy_from(np.arange(8, dtype=np.int32)).ptr
        assert (array.resize(3).ptr, array.nbytes, array.allocated_nbytes) == (pointer, 12, 32)
        assert DeviceView(pointer + 4, 2, "int32", device).numpy().tolist() == [1, 2]
        assert array.resize((5, 5)).allocated_nbytes == 100
        for wrong, reason in (
            (np.zeros(24, np.int32), "96 bytes into 100"),
            (np.zeros(25, np.float32), "holds f32"),
            (np.zeros((5, 5), np.int32).T, "contiguous"),
            ([1], "expected an array"),
        ):
            with pytest.raises(BadInput, match=reason):
                array.copy_from(wrong)
        with pytest.raises(BadInput, match="read-only"):
            array.copy_to(bytes(100))
    assert (array.ptr, array.shape, array.allocated_nbytes) == (0, (), 0)
    for use in (array.numpy, array.view, array.__dlpack__):
        with pytest.raises(BadInput, match="freed"):
            use()


def test_scalars_empty_shapes_and_pointers(device):
    assert DeviceArray(device=device).copy_from(np.float32(2.5)).numpy().item() == 2.5
    empty = DeviceArray((3, 0), device=device)
    assert (empty.ptr, empty.nbytes, empty.numpy().shape) == (0, 0, (3, 0))
    pointers = DeviceArray(1, "pointer", device).copy_from(np.array([1 << 47]))
    assert pointers.numpy().tolist() == [1 << 47] and pointers.dtype != DType("int64")
    for shape in (-1, (1 << 40, 1 << 40), 1.5, (1,) * 65):
        with pytest.raises(BadInput):
            DeviceArray(shape, device=device)


def test_three_gibibytes(device):
    source = np.zeros(3 << 30, np.uint8)
    source[-1] = 7
    with DeviceArray.raw(3 << 30, device) as array:
        assert DeviceView(array.copy_from(source).ptr + array.nbytes - 2, 2, "uint8", device).numpy().tolist() == [0, 7]


def test_a_copy_on_a_stream_is_asynchronous_and_keeps_its_source(device):
    stream, array = Stream(device), DeviceArray(1000, "int64", device)
    source = BufferManager(stream).copy_from(np.arange(1000), "pinned")
    stream.synchronize()
    stream._delay(200_000)
    array.copy_from(source, stream)
    with Event(device) as done:
        done.record(stream)
        assert not done.query()
    array.copy_from(np.arange(1000) * 2, stream)
    gc.collect()
    assert array.numpy().sum() == 999_000
    stream.free()
    with pytest.raises(BadInput, match="freed"):
        stream.synchronize()


def test_an_exported_block_of_an_arena_does_not_move(device):
    arena = Arena(16 << 20, device, log=True)
    first, second = arena.allocate(6 << 20), arena.allocate(6 << 20).copy_from(np.full(6 << 20, 3, np.uint8))
    tensor = torch.from_dlpack(second)
    first.free()
    with pytest.raises(OutOfMemory, match="exported"):
        arena.allocate(8 << 20)
    del tensor
    assert arena.allocate(8 << 20).nbytes and (second.numpy() == 3).all()
    assert [entry["moved"] for entry in arena.log if entry["action"] == "allocate"] == [0, 0, 6 << 20]


def test_a_chunk_store_writes_back_what_was_modified(device):
    stream, store = Stream(device), ChunkStore(64, 5, DeviceArray.raw(128, device))
    for chunk in range(5):
        store.acquire(chunk, stream).copy_from(np.full(64, chunk, np.uint8), stream)
        store.release(chunk, stream, modified=True)
    assert [store.on_host(chunk).numpy()[-1] for chunk in range(5)] == list(range(5))
    assert (store.loads, store.write_backs) == (5, 5)
    store.acquire(0, stream), store.acquire(1, stream)
    with pytest.raises(OutOfMemory, match="held"):
        store.acquire(2, stream)

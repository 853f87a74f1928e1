import json
import lzma
from pathlib import Path

import pytest
import torch
from memplan import MetaTensor


def peak_of(op, tensors):
    operands = [MetaTensor(tensor) for tensor in tensors]
    MetaTensor.reset_peak_memory()
    before = MetaTensor.current_peak_memory()
    result = getattr(torch, op)(*operands)
    assert isinstance(result, MetaTensor) and result.shape == getattr(torch, op)(*tensors).shape
    return MetaTensor.current_peak_memory() - before


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("op", "shapes", "fp32_peak"),
    [
        ("matmul", [(4, 256), (256, 1024)], 16384),
        ("addmm", [(64,), (4, 16), (16, 64)], 1024),
        ("bmm", [(10, 4, 15), (10, 15, 64)], 10240),
    ],
)
def test_peaks_measured_on_an_h100(op, shapes, fp32_peak, dtype):
    tensors = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    assert [peak_of(op, tensors) for _ in ("miss", "hit")] == [fp32_peak * dtype.itemsize // 4] * 2


def test_a_stepped_operand_is_copied_and_the_call_is_cached():
    left, right = (torch.empty(2048, columns, dtype=torch.bfloat16, device="meta") for columns in (4096, 1024))
    assert peak_of("mm", [left[:, ::2], right]) == 12_582_912
    assert "+4194304 +8388608 blas -1 => (bf16[2048,1024]{1024,1}#0)" in MetaTensor.cached_calls("mm").values()


def test_memory_comes_back_and_plain_tensors_are_left_alone():
    before = MetaTensor.current_memory()
    x = MetaTensor(torch.empty(8, 4, 16, 16))
    y = torch.nn.functional.conv2d(x.relu().transpose(2, 3).contiguous(), MetaTensor(torch.empty(2, 4, 3, 3))).sum(0)
    assert y.shape == (2, 14, 14) and MetaTensor.current_memory() - before == 32768 + 2048 and "MetaTensor" in repr(y)
    del x, y
    kept = torch.empty(1000, device="meta") + 1
    assert MetaTensor.current_memory() == before and kept.is_meta


def test_recorded_products_with_odd_operands():
    """On a GPU each call is measured, and then found in the cache; elsewhere the rules answer."""
    recording = Path(__file__).parents[1] / "data/matmuls.json.xz"
    cases = json.loads(lzma.decompress(recording.read_bytes()))
    assert len(cases) == 500
    for op, dtype, layouts, peak in cases:
        tensors = [
            torch.empty(stored, dtype=getattr(torch, dtype), device="meta").as_strided(*view)
            for stored, *view in layouts
        ]
        assert [peak_of(op, tensors) for _ in ("miss", "hit")] == [peak, peak], (op, dtype, layouts)

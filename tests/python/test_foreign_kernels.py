"""Kernels that are not ATen's never run on a traced tensor."""

import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import pytest
from memplan import Plan
from memplan._formats.job import ScriptProgram
from memplan._formats.measurements import Platform
from memplan._torch.versions import installed_versions
from memplan._tracing import calibration
from memplan._tracing.probe import Probe
from memplan._tracing.settings import parse_settings

CUSTOM_OP = """
    @torch.library.custom_op("demo::double", mutates_args=(), device_types="cuda")
    def double(x: torch.Tensor) -> torch.Tensor:
        os.abort()
"""


def test_custom_op_uses_its_shape_rule(trace):
    outcome = trace(f"""{CUSTOM_OP}
    double.register_fake(lambda x: x.new_empty(2 * len(x)))
    library = torch.library.Library("demo", "FRAGMENT")
    library.define("late(Tensor x) -> Tensor")
    torch.ops.demo.late.default
    library.impl("late", lambda x: os.abort(), "CUDA")
    library.impl("late", torch.empty_like, "Meta")
    x = torch.empty(MIB, device="cuda")
    kept = double(x), torch.ops.demo.late(x)
    """)
    assert outcome.report["peak_requested"] == 16 << 20
    assert outcome.assumes("opaque") and outcome.assumes("demo::double, demo::late")


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        (CUSTOM_OP + '    double(torch.empty(4, device="cuda"))', "register_fake"),
        ('import ctypes\nx = torch.empty(4, device="cuda")\nctypes.memset(x.data_ptr(), 0, 4)', "custom_op"),
        ('torch.empty(4, device="cuda:1")', "use cuda:0"),
        ("torch.ones(4, 4).to_sparse().cuda() @ torch.ones(4, 4).cuda()", "use dense ones"),
        ('torch.distributed.init_process_group("nccl")', "--world-size"),
    ],
)
def test_refusals_give_the_remedy(trace, source, remedy):
    assert remedy in trace(source, status=2).stderr.splitlines()[-1]


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="this torch brings no Triton")
def test_triton_kernels_are_opaque(trace):
    outcome = trace("""
        import triton, triton.language as tl
        @triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=[])
        @triton.jit
        def fill(pointer, BLOCK: tl.constexpr):
            tl.store(pointer + tl.arange(0, BLOCK), 1)
        fill[(1,)](torch.empty(128, device="cuda"))
    """)
    assert outcome.assumes("Triton kernels are opaque") and outcome.assumes("fill")
    assert outcome.report["peak_requested"] == (256 << 20) + 512


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="this torch brings no Triton")
def test_a_triton_kernel_writes_only_what_it_stores_to(trace):
    trace("""
        import triton, triton.language as tl
        @triton.jit
        def put(pointer, values):
            tl.store(pointer + tl.arange(0, 4), values)
        @triton.jit
        def move(source, target, counter, count, COUNTS: tl.constexpr):
            put(target, tl.load(source + tl.arange(0, 4)))
            if COUNTS:
                tl.atomic_add(counter, count)
        @torch.library.triton_op("demo::move", mutates_args=("target", "counter"))
        def launch(source: torch.Tensor, target: torch.Tensor, counter: torch.Tensor, count: int) -> None:
            torch.library.wrap_triton(move)[(1,)](source, target, counter, count, count > 0)
        for count, expected in ((0, [7, 0, 7]), (3, [7, 0, 0])):
            tensors = [torch.full((4,), 7, device="cuda") for _ in range(3)]
            launch(*tensors, count)
            assert [each[0].item() for each in tensors] == expected
    """)


def test_a_product_takes_the_dtype_that_it_is_asked_for(trace):
    trace("""
        half, total = torch.empty(3, 8, 8, device="cuda", dtype=torch.bfloat16), torch.empty(3, 8, 8, device="cuda")
        for product, operands in (
            (torch.mm, (half[0], half[0])), (torch.addmm, (total[0], half[0], half[0])),
            (torch.bmm, (half, half)), (torch.baddbmm, (total, half, half)),
        ):
            result = product(*operands, out_dtype=torch.float32)
            assert (result.dtype, result.shape) == (torch.float32, operands[-1].shape)
            before = requested()
            assert product(*operands, out_dtype=torch.float32, out=result) is result and requested() == before
    """)


@pytest.mark.parametrize("optimizer", ["SGD(table.parameters(), momentum=0.9)", "SparseAdam(table.parameters())"])
def test_a_sparse_gradient_has_only_the_rows_that_were_used(trace, optimizer):
    report = trace(f"""
        table, bags = nn.Embedding(MIB, 64, sparse=True).cuda(), nn.EmbeddingBag(MIB, 64, sparse=True, device="meta")
        bags.weight = table.weight
        optimizer = torch.optim.{optimizer}
        for _ in range(2):
            rows = torch.randint(MIB, (64, 16)).cuda()
            for layer in (table, bags):
                layer(rows).sum().backward()
            assert table.weight.grad.is_sparse and table.weight.grad._nnz() == 2048
            optimizer.step()
            optimizer.zero_grad()
    """).report
    tables = 3 if "Adam" in optimizer else 1
    assert report["steps"] == 2 and 0 < report["peak_requested"] - tables * (256 << 20) < 16 << 20


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="this torch brings no Triton")
@pytest.mark.parametrize(
    ("launch", "is_recomputed"), [("pass", True), ("fill[(1,)](gate)", False), ("Fill.apply(gate)", False)]
)
def test_what_a_triton_kernel_may_overwrite_is_not_recomputed(memplan_cli, write_script, launch, is_recomputed):
    script = write_script(f"""
        import triton, triton.language as tl
        @triton.jit
        def fill(pointer):
            tl.store(pointer + tl.arange(0, 64), 1)
        class Fill(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                fill[(1,)](x)
                return x
        class Block(nn.Sequential):
            def forward(self, x):
                gate = torch.zeros_like(x)
                {launch}
                return super().forward(x) * gate
        model = nn.Sequential(*(Block(nn.Linear(1024, 1024)) for _ in range(12))).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            model(torch.randn(16384, 1024, device="cuda")).sum().backward()
            optimizer.step()
    """)
    memplan_cli("plan", "--gpu", "h100", "--budget", "1400MiB", "-o", "plan.json", script)
    plan = Plan.load("plan.json").to_dict()
    assert plan["segments"]
    assert any("zeros_like#0" in each["recompute"] for each in plan["segments"]) == is_recomputed


def test_a_compiled_cuda_extension_is_refused(trace, tmp_path):
    # It has the symbol by which an extension that links to c10_cuda is recognised.
    (tmp_path / "demo_kernels.cpp").write_text("""
        #include <Python.h>
        namespace c10::cuda { int device_count() { return 0; } }
        static PyMethodDef methods[] = {{"launch", [](PyObject*, PyObject*) -> PyObject* { abort(); }, METH_O}, {}};
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "demo_kernels", nullptr, -1, methods};
        PyMODINIT_FUNC PyInit_demo_kernels() { return PyModule_Create(&module); }
    """)
    include = sysconfig.get_path("include")
    subprocess.run(
        ["c++", "-std=c++17", "-shared", "-fPIC", "-I", include, "demo_kernels.cpp", "-o", "demo_kernels.so"],
        check=True,
    )
    outcome = trace(
        'sys.path.append(".")\nimport demo_kernels\ndemo_kernels.launch(torch.empty(4, device="cuda"))', status=2
    )
    assert "demo_kernels.launch is a compiled CUDA kernel" in outcome.stderr and "memplan calibrate" in outcome.stderr


EXTENSION = """
    #include <torch/csrc/utils/pybind.h>
    #include <torch/library.h>
    #include <ATen/ops/empty.h>
    namespace c10::cuda { int device_count() { return 0; } }
    at::Tensor twice(const at::Tensor& x) {
      const at::Tensor scratch = at::empty({8 * x.numel()}, x.options());
      return at::empty({2 * x.numel()}, x.options());
    }
    TORCH_LIBRARY(demo, m) { m.def("twice(Tensor x) -> Tensor"); m.impl("twice", c10::DispatchKey::DEVICE, twice); }
    PYBIND11_MODULE(demo_kernels, m) {
      m.def("launch", [](const at::Tensor& x, int copies, double, const std::string& mode) { return std::tuple(twice(x), x, copies + 1, mode); });
    }
"""


class ProbeOfTheCpu(Probe):
    """Its measurements count as an H100's."""

    platform = Platform("NVIDIA H100 80GB HBM3", *installed_versions())

    def __init__(self, compare_on):
        super().__init__("cpu")


def test_a_compiled_extension_is_measured_and_then_traced(memplan_cli, write_script, torch_device, monkeypatch):
    from torch.utils import cpp_extension

    Path("demo_kernels.cpp").write_text(EXTENSION.replace("DEVICE", torch_device.type.upper()))
    includes = [f"-I{each}" for each in (*cpp_extension.include_paths(), sysconfig.get_path("include"))]
    libraries = [f"-L{cpp_extension.TORCH_LIB_PATH}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    command = [
        "c++",
        "-std=c++20",
        "-shared",
        "-fPIC",
        *includes,
        "demo_kernels.cpp",
        *libraries,
        "-o",
        "demo_kernels.so",
    ]
    subprocess.run(command, check=True)
    script = write_script("""
        sys.path.append(os.getcwd())
        import demo_kernels
        x = torch.empty(MIB, device="cuda")
        for rate in (0.1, 0.2):
            made, same, count, mode = demo_kernels.launch(x, 2, rate, '50% "fast"')
            assert (made.shape, same is x, count, mode) == ((2 * MIB,), True, 3, '50% "fast"')
        assert torch.ops.demo.twice(made).shape == (4 * MIB,)
    """)
    assert "memplan calibrate" in memplan_cli("trace", script, status=2).stderr
    if torch_device.type == "cuda":
        memplan_cli("calibrate", script, json_report=False)
    else:
        monkeypatch.setattr(calibration, "Probe", ProbeOfTheCpu)
        calibration.calibrate(ScriptProgram.parse([script]), parse_settings("h100", None, ""), print)
    assert memplan_cli("trace", script).report["peak_requested"] == (1 + 2 + 16 + 4) * 4 << 20

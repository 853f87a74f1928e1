"""Kernels that are not ATen's never run on a traced tensor."""

import importlib.util
import subprocess
import sysconfig

import pytest
from memplan import Plan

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
        ("nn.Embedding(9, 9, sparse=True).cuda()(torch.tensor([1]).cuda()).sum().backward()", "sparse=False"),
        ("torch.cuda.CUDAGraph()", "eagerly"),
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


def test_compile_gives_the_eager_figure(trace):
    source = """
        model = {}(nn.Sequential(nn.Linear(512, 512), nn.GELU()).cuda())
        model(torch.randn(64, 512, device="cuda")).sum().backward()
    """
    compiled = trace(source.format("torch.compile"))
    assert compiled.report["peak_allocated"] == trace(source.format("")).report["peak_allocated"]
    assert compiled.assumes("eager figure")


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
    assert "demo_kernels.launch is a compiled CUDA kernel" in outcome.stderr

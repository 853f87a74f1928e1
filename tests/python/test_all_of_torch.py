"""Walks `torch.cuda` and torch's own catalogue of ops on the virtual device."""

import pytest
import torch

REFUSED = {"current_blas_handle": "", "current_solver_handle": "", "change_current_allocator": "None"}
REFUSED = {name: arguments for name, arguments in REFUSED.items() if hasattr(torch.cuda, name)}
# Newer releases have these, which take a path, or streams and a function.
NOT_CALLED = {"execute_on_streams", "export_dot", "export_graph_data"}


def test_every_function_and_property_of_torch_cuda_works(trace):
    outcome = trace(f"""
        import inspect
        state = torch.cuda.get_rng_state()
        given = dict(
            device=0, peer_device=0, seed=0, fraction=1.0, stream=torch.cuda.Stream(), size=512, debug_mode=0, res=0,
            new_state=state, new_states=[state], data_ptr=77, mem_ptr=torch.cuda.caching_allocator_alloc(512),
            pool=torch.cuda.MemPool(), callables=nn.Linear(4, 4).cuda(), sample_args=(torch.ones(4).cuda(),),
        )
        for name in sorted(set(torch.cuda.__all__) - set({REFUSED}) - {NOT_CALLED}):
            function = getattr(torch.cuda, name, None)
            if callable(function) and not isinstance(function, type):
                required = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
                function(*(given[p.name] for p in required if p.kind <= p.POSITIONAL_OR_KEYWORD))
        for name in dir(getattr(torch._C, "_CudaDeviceProperties", object)):
            name.startswith("_") or getattr(torch.cuda.get_device_properties(0), name)

        before = requested()
        address = torch.cuda.caching_allocator_alloc(3 * MIB)
        assert requested() == before + 3 * MIB < torch.cuda.device_memory_used()
        torch.cuda.caching_allocator_delete(address)
        assert requested() == before
        assert torch.cuda.ExternalStream(77) == torch.cuda.get_stream_from_external(77) != torch.cuda.default_stream()
    """)
    assert outcome.assumes("torch.cuda.utilization")


@pytest.mark.parametrize("name", REFUSED)
def test_the_others_are_refused_by_name(trace, name):
    assert f"torch.cuda.{name} is not modelled" in trace(f"torch.cuda.{name}({REFUSED[name]})", status=2).stderr


def test_jiterator_is_refused_by_name(trace):
    source = (
        'torch.cuda.jiterator._create_jit_fn("template <typename T> T same(T x) { return x; }")(torch.ones(1).cuda())'
    )
    assert "torch.cuda.jiterator is not modelled" in trace(source, status=2).stderr


@pytest.mark.skipif(torch.version.cuda is None, reason="a CPU build has no cuDNN")
def test_cudnn_is_the_one_that_is_installed(trace):
    trace(f"assert torch.backends.cudnn.version() == {torch._C._cudnn.getVersionInt()}")


def test_a_fault_of_the_tracer_s_is_not_blamed_on_the_script(trace):
    source = """
        from memplan._worker.device import cuda_queries
        cuda_queries._raw_blocks = None
        torch.cuda.caching_allocator_delete(0)
    """
    error = trace(source, status=2).stderr
    assert "a fault of memplan's" in error and "the script raised" not in error

"""Every op in torch's own catalogue of test inputs (OpInfo) traces: forward, backward and with out=."""

WALK = """
    import itertools, warnings
    from memplan._native import _tracer
    from torch.testing._internal.common_methods_invocations import op_db
    warnings.simplefilter("ignore")
    # Otherwise the first refusal would end the walk.
    _tracer.on_refusal(lambda _: None)

    def run(op, device):
        dtypes = op.supported_dtypes("cuda")
        dtype = next((each for each in (torch.float32, torch.long, torch.float16, torch.complex64) if each in dtypes), None)
        trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
        for sample in itertools.islice(op.sample_inputs(device, dtype, requires_grad=trains), 0, 9, 3) if dtype else ():
            result = op(sample.input, *sample.args, **sample.kwargs)
            results = result if isinstance(result, (list, tuple)) else [result]
            for each in results:
                if torch.is_tensor(each) and each.requires_grad and each.layout is torch.strided:
                    each.backward(torch.ones_like(each), retain_graph=True)
            if op.supports_out and all(map(torch.is_tensor, results)):
                out = tuple(each.new_empty(0) for each in results)
                with torch.no_grad():
                    op(sample.input, *sample.args, **sample.kwargs, out=out[0] if torch.is_tensor(result) else out)
                assert [each.shape for each in out] == [each.shape for each in results]

    def fails(op, device):
        try:
            run(op, device)
        except Exception as error:
            return str(error) or repr(error)

    for op in op_db:
        # jiterator is refused from Python, which ends the trace.
        if "jiterator" not in op.name and (error := fails(op, "cuda")):
            if "memplan cannot trace" in error:
                print("refused", op.name)
            elif not fails(op, "cpu"):
                print("broken", op.full_name, repr(error[:200]))
    print("walked", len(op_db))
"""


def test_each_op_traces_or_is_refused_by_name(trace):
    lines = [line.split(" ", 2) for line in trace(WALK, "--steps", "all").stdout.splitlines()]
    # torch has no CUDA kernel for the first one's out=. The second's list of empty tensors is not resized.
    assert [line[1] for line in lines if line[0] == "broken"] == ["narrow_copy", "split_with_sizes_copy"]
    assert all("sparse" in line[1] for line in lines if line[0] == "refused")
    assert any(line[0] == "walked" and int(line[1]) > 600 for line in lines)

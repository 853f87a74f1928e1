"""A script that needs flash-attn is traced where that is not installed."""

import pytest

HEADS = """
    # Autograd's own thread may hold a result a moment longer than its caller does.
    torch.autograd.set_multithreading_enabled(False)
    def heads(*shape):
        return torch.empty(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    def peak_of(work):
        before = requested()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
"""


def test_version_2_allocates_as_the_copy_of_it_in_torch_does(trace):
    """torch's flash kernels are built from flash-attn 2's source, and their rule was checked on a GPU."""
    outcome = trace(f"""{HEADS}
    from flash_attn import flash_attn_func
    import random
    from torch.nn.attention import SDPBackend, sdpa_kernel
    draw = random.Random(0)
    for _ in range(40):
        batch, tokens, width = draw.choice([1, 2, 16]), draw.choice([100, 512, 3000]), draw.choice([32, 64, 128, 256])
        keys, groups = draw.choice([1, 4]), draw.choice([1, 1, 4])
        gradient, q, k, v = (heads(batch, tokens, count, width) for count in (keys * groups, keys * groups, keys, keys))
        def ours():
            return flash_attn_func(q, k, v, causal=True)
        def theirs():
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                return F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), is_causal=True, enable_gqa=True).transpose(1, 2)
        for use in (lambda attend: attend(), lambda attend: torch.autograd.grad(attend(), (q, k, v), gradient)):
            found = [peak_of(lambda: use(attend)) for attend in (ours, theirs)]
            assert abs(found[0] - found[1]) <= 1024, (q.shape, k.shape, found)
    """)
    assert outcome.assumes("flash-attn 2 allocates is taken from its source")


def test_packed_sequences_and_stacked_operands(trace):
    trace(f"""{HEADS}
    try:
        import flash_attn_interface
    except ImportError as error:
        raise RuntimeError("please install flash-attn 3") from error
    import flash_attn
    from flash_attn.bert_padding import pad_input, unpad_input
    mask = (torch.arange(600) < torch.tensor([[600], [400]])).cuda()
    stacked = heads(2, 600, 3, 8, 60)
    packed, indices, bounds, longest, _ = unpad_input(stacked, mask)
    assert (packed.shape[0], bounds.tolist(), longest) == (1000, [0, 600, 1000], 600)
    out = pad_input(flash_attn.flash_attn_varlen_qkvpacked_func(packed, bounds, longest), indices, 2, 600)
    assert out.shape == (2, 600, 8, 60) and torch.autograd.grad(out.sum(), stacked)[0].shape == stacked.shape

    q, k, v, gradient = heads(1000, 8, 128), heads(1000, 2, 128), heads(1000, 2, 128), heads(1000, 8, 128)
    results = 2 * (q.numel() + k.numel() + v.numel())
    for package, workspace in (
        # Sums and query gradients in fp32, with 128 spare rows for each sequence, and each query head's dk and dv.
        (flash_attn, 4 * 8 * 1256 * 129 + 2 * 2 * 1000 * 8 * 128),
        # The same in tiles of 64 and 128 rows, but with dk and dv in fp32, and a lock for each tile.
        (flash_attn_interface, 4 * 8 * 1152 * 130 + 2 * 4 * 2 * 1280 * 128 + 4 * 10 * 2 * 8),
    ):
        out = package.flash_attn_varlen_func(q, k, v, bounds, bounds, 600, 600, causal=True)
        assert peak_of(lambda: torch.autograd.grad(out, (q, k, v), gradient)) == results + workspace
    """)


def test_a_script_that_can_do_without_it_finds_it_missing(trace, monkeypatch):
    source = "import importlib.util\nprint('found', importlib.util.find_spec('flash_attn') is not None)"
    assert "found False" in trace(source).stdout
    monkeypatch.setenv("MEMPLAN_STAND_INS", "flash_attn")
    assert "found True" in trace(source).stdout


def test_it_fails_where_the_real_one_would(trace):
    source = f"{HEADS}\n    from flash_attn import flash_attn_func\n    flash_attn_func(*[heads(1, 8, 2, 64)] * 3)"
    assert "needs an Ampere GPU" in trace(source, gpu="t4", status=2).stderr


@pytest.mark.libraries
def test_transformers_attends_with_each_build_of_it(trace):
    outcome = trace("""
        import transformers
        tokens = torch.ones(2, 4096, dtype=torch.long).cuda()
        mask = (torch.arange(4096) < torch.tensor([[4096], [1000]])).long().cuda()
        for name in ("flash_attention_2", "flash_attention_3", "kernels-community/flash-attn2", "kernels-community/vllm-flash-attn3"):
            config = transformers.LlamaConfig(vocab_size=100, hidden_size=256, intermediate_size=256, num_hidden_layers=1, num_attention_heads=4)
            with torch.device("cuda"):
                model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=name)
            for more in ({}, {"attention_mask": mask}):
                model(input_ids=tokens, labels=tokens, **more).loss.backward()
    """)
    assert outcome.assumes("flash-attn 2 allocates") and outcome.assumes("flash-attn 3 allocates")
    # A mask of every pair of tokens would take 64 MiB more.
    assert outcome.report["peak_allocated"] < 200 << 20

"""The libraries that people fine-tune with run their own Python, and only their kernels are replaced."""

import json
import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.libraries

ROOT = Path(__file__).parents[2]
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 8000,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}


def recording(suite, job, variant="default"):
    return json.loads((ROOT / f"tests/data/{suite}_peaks.json").read_text())["workloads"][job][variant]


@pytest.mark.parametrize("job", ["int8_lora", "liger_llama", "trl_dpo", "trl_sft_qlora", "deepspeed_zero2"])
def test_a_recorded_job_has_its_real_peaks(memplan_cli, job):
    report, real = (
        memplan_cli("trace", "--gpu", "h100", ROOT / "bench/jobs/stacks.py", job).report,
        recording("stacks", job),
    )
    assert report["peak_allocated"] == pytest.approx(real["peak_allocated"], rel=1e-3)
    assert report["peak_reserved"] == pytest.approx(real["peak_reserved"], rel=5e-3)
    assert bool(report["peak_paged"]) == (job == "trl_sft_qlora")


@pytest.mark.parametrize(
    ("job", "variant"),
    [("sparse_adagrad", "default"), ("deepspeed_zero3_of_8", "capped"), ("published_nf4_qwen", "starved")],
)
def test_a_later_recording_fits_or_fails_as_it_did(memplan_cli, job, variant):
    real = recording("stacks_held_out", job, variant)
    budget = ("--budget", real["cap"]) if "cap" in real else ()
    script = ROOT / "bench/jobs/stacks_held_out.py"
    report = memplan_cli("trace", "--gpu", "h100", *budget, script, job, status=int(real["out_of_memory"])).report
    assert report["peak_reserved"] == pytest.approx(real["peak_reserved"], rel=5e-3)


def test_paged_state_is_shown_and_is_not_the_allocator_s(trace):
    outcome = trace("""
        import bitsandbytes
        bitsandbytes.__version__ = "0.99.1"
        weight = nn.Parameter(torch.ones(16 * MIB, device="cuda"))
        weight.grad = torch.ones_like(weight)
        bitsandbytes.optim.PagedAdamW32bit([weight]).step()
    """)
    assert (outcome.report["peak_paged"], outcome.report["peak_requested"]) == (128 << 20, 128 << 20)
    assert "paged            128.00 MiB" in outcome.stdout
    assert outcome.assumes("bitsandbytes 0.99.1 is taken to behave as 0.51 does")


def test_a_model_loads_alike_with_and_without_its_weights(trace):
    """Each kind of checkpoint is saved, and then loaded from its file, from a clone's pointer, and from no file."""
    source = f"""
        import gc, shutil, peft, transformers
        from pathlib import Path
        quantised = transformers.BitsAndBytesConfig
        def cost(load):
            gc.collect()
            before = requested()
            torch.cuda.reset_peak_memory_stats()
            model = load()
            assert not any(each.is_meta for each in model.parameters())
            return requested() - before, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
        def compare(file, load):
            real = cost(load)
            Path(file).write_text("version https://git-lfs.github.com/spec/v1\\n")
            assert cost(load) == real, (file, cost(load), real)
            os.remove(file)
            assert cost(load) == real
        load = lambda folder, **options: transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=0, **options)
        for name, fields, quantisation in [
            ("tied", dict(tie_word_embeddings=True), None),
            ("experts", dict(model_type="mixtral", num_local_experts=2), None),
            ("nf4", dict(), quantised(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)),
            ("fp4", dict(), quantised(load_in_4bit=True)),
            ("int8", dict(), quantised(load_in_8bit=True)),
        ]:
            transformers.AutoConfig.for_model(**{LLAMA} | fields).save_pretrained(name)
            load(name, quantization_config=quantisation).save_pretrained(name)
            compare(name + "/model.safetensors", lambda: load(name))
        peft.get_peft_model(load("tied"), peft.LoraConfig(r=64)).save_pretrained("adapter")
        compare("adapter/adapter_model.safetensors", lambda: peft.PeftModel.from_pretrained(load("tied"), "adapter"))
        assert any("lora_A" in name for name, _ in load("adapter").named_parameters())
    """
    assert trace(source).assumes("were not fetched")


def test_diffusers_and_timm_load_with_no_weights(trace):
    outcome = trace("""
        import diffusers, timm
        from pathlib import Path
        unet = diffusers.UNet2DModel(block_out_channels=(64, 128), down_block_types=["DownBlock2D"] * 2, up_block_types=["UpBlock2D"] * 2)
        diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("pipeline", max_shard_size="4MB")
        for file in Path("pipeline").rglob("*.safetensors"):
            file.unlink()
        pipeline = diffusers.DiffusionPipeline.from_pretrained("pipeline", variant="fp16", torch_dtype=torch.float16).to("cuda")
        assert requested() == sum(2 * each.numel() for each in unet.parameters())
        assert timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=3).cuda().fc.out_features == 3
    """)
    assert outcome.assumes("pipeline/unet, timm/resnet18.a1_in1k")


def test_generation_is_as_long_as_it_may_be(trace):
    outcome = trace(f"""
        import transformers
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**{LLAMA})).eval()
            prompt = torch.ones(2, 5, dtype=torch.long)
        for options in ({{}}, dict(do_sample=True), dict(num_beams=4), dict(num_beams=3, early_stopping=True)):
            stops = [0, 1, 2, 4000, 4001]
            tokens = model.generate(prompt, max_new_tokens=12, eos_token_id=stops, pad_token_id=0, **options)
            assert tokens.shape == (2, 17), (options, tokens.shape)
    """)
    assert outcome.assumes("as long as it may be")


def test_a_detection_model_samples_all_the_boxes_that_it_may(trace):
    outcome = trace("""
        import torchvision
        model = torchvision.models.get_model("fasterrcnn_mobilenet_v3_large_fpn", weights_backbone=None).cuda()
        sampled = []
        model.roi_heads.box_head.register_forward_pre_hook(lambda _, operands: sampled.append(len(operands[0])))
        target = {"boxes": torch.tensor([[10.0, 20, 200, 300]]).cuda(), "labels": torch.tensor([1]).cuda()}
        sum(model([torch.rand(3, 320, 320).cuda()] * 2, [target] * 2).values()).backward()
        assert sampled == [2 * 512], sampled
    """)
    assert outcome.assumes("as many boxes as it may")


def test_deepspeed_s_sub_groups_are_one_step_and_its_offload_takes_no_memory(trace):
    source = """
        import deepspeed, resource
        zero = {"stage": 3, "sub_group_size": 1e6, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
        config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero, "optimizer": {"type": "AdamW"}}
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(6)))
        engine = deepspeed.initialize(model=model, config=config)[0]
        for step in range(5):
            engine.backward(engine(torch.ones(1, 8192, device="cuda", dtype=torch.bfloat16)).sum())
            engine.step()
            # The rank's share of the state is 3 GiB.
            assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * 2**20
            print("finished", step)
    """
    outcome = trace(source, "--world-size", 2, "--rank", 0, "--steps", 2)
    assert outcome.report["steps"] == 2 and "finished 1" in outcome.stdout and "finished 2" not in outcome.stdout


@pytest.fixture
def estimate(memplan_cli):
    def run(*options, command="estimate", status=0, **fields):
        Path("config.json").write_text(json.dumps(LLAMA | fields))
        return memplan_cli(
            command, "--gpu", "h100", "--batch", 4, "--seq", 1024, *options, "config.json", status=status
        )

    return run


def test_a_quantised_config_is_the_same_model_as_the_option_gives(estimate):
    written = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True}
    by_config = estimate("--lora", 16, quantization_config=written | {"bnb_4bit_compute_dtype": "bfloat16"})
    by_option = estimate(
        "--quantize", "fp4", "--liger", "--attention", "flash_attention_2", "--optimizer", "adamw-8bit"
    )
    sizes = [each.report["breakdown"] for each in (by_config, by_option)]
    assert sizes[0]["parameters"] == pytest.approx(sizes[1]["parameters"], rel=0.02)
    assert sizes[1]["optimizer_state"] < 0.3 * sizes[0]["optimizer_state"]
    assert {"bitsandbytes", "liger_kernel"} <= by_option.report["adapters"].keys() and by_option.assumes("flash-attn 2")


def test_an_unknown_quantisation_is_not_taken_for_none(estimate):
    assert "quant_method" in estimate(quantization_config={"quant_method": "unheard_of"}, status=2).stderr


@pytest.mark.parametrize(
    ("kind", "vision", "text", "tokens"),
    [
        ("llava", {"model_type": "clip_vision_model", "num_hidden_layers": 2, "image_size": 224, "patch_size": 14}, {}, 512),
        ("qwen2_vl", {"depth": 2, "hidden_size": 1024}, {"model_type": "qwen2_vl_text", "rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]}}, 512),
    ],
)  # fmt: skip
def test_a_vision_language_config_trains_on_images(memplan_cli, kind, vision, text, tokens):
    config = {
        "model_type": kind,
        "vision_config": vision,
        "text_config": LLAMA | text,
        "image_token_id": 4,
        "image_token_index": 4,
    }
    Path("config.json").write_text(json.dumps(config))
    outcome = memplan_cli("estimate", "--gpu", "h100", "--batch", 2, "--seq", 1024, "--images", 2, "config.json")
    assert outcome.assumes(f"take {tokens} of each row's tokens")


@pytest.mark.parametrize(("kind", "shard"), [("nf4", 4), ("int8", 1)])
def test_a_quantised_model_has_layouts(estimate, kind, shard):
    options = ("--gpus", 4, "--shard", shard, "--quantize", kind, "--optimizer", "adamw-8bit")
    found = estimate(*options, command="parallel").report
    assert [(each["dp"], each["confirmed"]) for each in found["layouts"]] == [(4 // shard, True)]


def test_deepspeed_s_own_keys_change_the_prediction(estimate):
    def peak(**more):
        settings = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 1, "reduce_bucket_size": "auto"}}
        Path("ds.json").write_text(json.dumps(settings | {"gradient_accumulation_steps": 2} | more))
        found = estimate("--gpus", 2, "--deepspeed", "ds.json", command="parallel", num_hidden_layers=8).report
        return found["layouts"][0]["peak_reserved"]

    assert peak(data_types={"grad_accum_dtype": "fp32"}) > peak()


def test_a_user_s_package_can_bring_an_adapter(trace, monkeypatch, tmp_path):
    Path("fastnorm.py").write_text("import os\n__version__ = '2.0'\ndef rms_norm(x):\n    os.abort()\n")
    manual = (ROOT / "docs/libraries.md").read_text()
    Path("fastnorm_memplan.py").write_text(manual[manual.index("# fastnorm_memplan.py") :].partition("```")[0])
    Path("fastnorm-2.0.dist-info").mkdir()
    Path("fastnorm-2.0.dist-info/METADATA").write_text("Name: fastnorm\nVersion: 2.0\n")
    Path("fastnorm-2.0.dist-info/entry_points.txt").write_text(
        "[memplan.adapters]\nfastnorm = fastnorm_memplan:adapt\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    report = trace("from fastnorm import rms_norm\nrms_norm(torch.empty(MIB, 2, device='cuda'))").report
    assert (report["adapters"], report["peak_requested"]) == ({"fastnorm": "2.0"}, 20 << 20)

"""`memplan estimate`."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.libraries

RECORDED = json.loads((Path(__file__).parents[1] / "data/peaks.json").read_text())["workloads"]
LLAMA = {
    "model_type": "llama", "torch_dtype": "bfloat16", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192,
    "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
}  # fmt: skip


@pytest.fixture
def estimate(memplan_cli):
    def run(config, *options, source="config.json", status=0, encoding="utf-8"):
        Path("config.json").write_text(json.dumps(config), encoding=encoding)
        return memplan_cli("estimate", "--gpu", "h100", source, *options, status=status)

    return run


@pytest.mark.parametrize(
    ("job", "config", "batch", "length"),
    [("llama_1b_bf16", LLAMA, 1, "4k"), ("gpt2_fp32", {"model_type": "gpt2"}, 4, "1024")],
)
def test_a_config_gives_the_recorded_peak(estimate, job, config, batch, length):
    report = estimate(config, "--batch", batch, "--seq", length, encoding="utf-16").report
    assert report["peak_allocated"] == pytest.approx(RECORDED[job]["default"]["peak_allocated"], rel=0.005)


def test_a_flag_beats_the_file_and_an_adapter_is_read(estimate):
    Path("adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 4, "target_modules": ["q_proj"], "inference_mode": True})
    )
    outcome = estimate(
        LLAMA | {"num_hidden_layers": 2},
        "--batch",
        1,
        "--seq",
        "2k",
        "--dtype",
        "fp32",
        "--lora",
        8,
        "--checkpointing",
        source=".",
    )
    assert outcome.assumes("float32, from --dtype")
    assert outcome.report["breakdown"]["optimizer_state"] == 2 * 2 * 4 * 2 * 8 * 2048


def test_infinity_as_transformers_saves_it(estimate):
    config = {"model_type": "mamba2", "num_hidden_layers": 1, "time_step_limit": [0.0, {"__float__": "Infinity"}]}
    assert estimate(config, "--batch", 1, "--seq", 32).assumes("Mamba2ForCausalLM")


def test_an_encoder_decoder_in_mixed_precision(estimate):
    config = {"model_type": "t5"}
    assert estimate(config, "--batch", 2, "--seq", 32, "--mixed-precision", "fp16", "--accumulation", 2).assumes(
        "T5ForConditionalGeneration"
    )


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        (LLAMA, (), "--seq"),
        (LLAMA, ("--seq", "0"), "above 0"),
        (LLAMA | {"quantization_config": {"bits": 4}}, ("--seq", 8), "quantised"),
        ({"model_type": "novel"}, ("--seq", 8), "--trust-remote-code"),
        (LLAMA | {"hidden_size": "4096"}, ("--seq", 8), "rejects this llama config"),
        (LLAMA | {"num_hidden_layers": 10**9}, ("--seq", 8), "4096 layers"),
        ([], ("--seq", 8), "JSON object"),
    ],
)
def test_what_cannot_be_estimated_is_refused(estimate, config, options, reason):
    assert reason in estimate(config, "--batch", 1, *options, status=2).stderr

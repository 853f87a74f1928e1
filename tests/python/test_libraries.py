"""Training loops of other libraries, traced as they are."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.libraries

LLAMA = """
    import transformers
    config = transformers.LlamaConfig(vocab_size=4000, hidden_size=512, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=8)
    data = [{"input_ids": torch.arange(128), "labels": torch.arange(128)}] * 32
"""


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_trainer_saves_rotates_and_reloads_without_touching_files(trace):
    Path("out/checkpoint-1").mkdir(parents=True)
    for name in ("checkpoint-1/model.safetensors", "model.safetensors", "config.json", "tokenizer.json"):
        Path("out", name).write_text("precious")
    before = files()
    outcome = trace(f"""{LLAMA}
    import tokenizers
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))
    arguments = transformers.TrainingArguments(
        "out", max_steps=6, save_steps=2, eval_steps=2, eval_strategy="steps", save_total_limit=1, bf16=True, tf32=True,
        gradient_accumulation_steps=2, load_best_model_at_end=True, report_to=[], logging_steps=1,
    )
    trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, train_dataset=data, eval_dataset=data)
    trainer.train()
    trainer.save_model()
    tokenizer.save_pretrained("out")
    """)
    assert outcome.report["steps"] == 6 and outcome.report["breakdown"]["optimizer_state"] > 70e6
    assert files() == before and [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-1"]


def test_from_pretrained_with_peft_and_accelerate(trace):
    outcome = trace(f"""{LLAMA}
    import accelerate, peft
    config.hidden_size, config.intermediate_size, config.num_hidden_layers = 4096, 16384, 4
    with torch.device("cuda"):
        transformers.LlamaForCausalLM(config).save_pretrained("base")
    transformers.AutoModelForCausalLM.from_pretrained("base", device_map="auto")
    model = transformers.AutoModelForCausalLM.from_pretrained("base", dtype=torch.bfloat16)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(data, 8, shuffle=True))
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.save_state("state")
    model.save_pretrained("adapter")
    model.eval().generate(torch.arange(8).view(1, 8).cuda(), max_new_tokens=4)
    peak = int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
    assert peak < 2000_000, peak
    """)
    assert outcome.report["steps"] == 4 and not list(Path().iterdir())


def test_lightning_with_a_timm_model(trace):
    outcome = trace("""
        import lightning, timm
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = timm.create_model("convnext_atto", drop_path_rate=0.1)
            def training_step(self, batch):
                loss = F.cross_entropy(self.net(batch[0]), batch[1])
                self.log("loss", loss, prog_bar=True)
                return loss
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        data = torch.utils.data.TensorDataset(torch.randn(8, 3, 64, 64), torch.arange(8))
        trainer = lightning.Trainer(max_epochs=2, precision="16-mixed", logger=False)
        trainer.fit(Task(), torch.utils.data.DataLoader(data, 4))
    """)
    assert outcome.report["steps"] == 4 and outcome.report["breakdown"]["parameters"] > 14e6
    assert not files()


def test_experts_in_a_python_loop_follow_the_routing_policy(trace):
    source = """
        import transformers
        config = transformers.MixtralConfig(vocab_size=100, hidden_size=256, intermediate_size=8192, num_hidden_layers=1, num_attention_heads=8)
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").cuda()
        ids = torch.randint(100, (4, 2048)).cuda()
        model(ids, labels=ids, output_router_logits=True).loss.backward()
    """
    balanced, worst = trace(source).report, trace(source, "--routing", "worst").report
    assert balanced["peak_allocated"] < worst["peak_allocated"]

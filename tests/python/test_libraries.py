"""Training loops of other libraries, traced as they are."""

import json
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


@pytest.mark.parametrize(
    "adapter", ["", "import peft; model = peft.get_peft_model(model, peft.LoraConfig(target_modules='all-linear'))"]
)
def test_trainer_is_planned_with_its_evaluation_and_checkpoints(memplan_cli, write_script, adapter):
    script = write_script(f"""{LLAMA}
    config.num_hidden_layers, data = 6, [{{"input_ids": torch.arange(1024), "labels": torch.arange(1024)}}] * 32
    model = transformers.LlamaForCausalLM(config)
    {adapter}
    arguments = transformers.TrainingArguments("out", max_steps=3, save_steps=2, eval_steps=2, eval_strategy="steps", bf16=True, report_to=[])
    transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8]).train()
    """)
    report = memplan_cli("plan", "--gpu", "h100", "--budget", "900MiB", "-o", "plan.json", script).report
    plan = json.loads(Path("plan.json").read_text())
    assert report["peak_reserved"] <= 900 << 20 < plan["unplanned"]["peak_reserved"] and plan["segments"]


def test_a_timm_model_is_planned(memplan_cli, write_script):
    script = write_script("""
    import timm
    model = timm.create_model("convnext_atto", drop_path_rate=0.1).cuda()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for _ in range(3):
        model(torch.randn(128, 3, 224, 224, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    """)
    assert (
        memplan_cli("plan", "--gpu", "h100", "--budget", "1800MiB", "-o", "plan.json", script).report["peak_reserved"]
        <= 1800 << 20
    )
    assert len(json.loads(Path("plan.json").read_text())["segments"]) > 3

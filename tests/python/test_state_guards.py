"""Whatever a script does to weights, gradients and optimizers, a plan gives the right result or names the line."""

import copy
import gc
import io
import time
import warnings
import weakref

import pytest
import torch
from memplan import Unsupported
from memplan._executor.cpu_update import CpuUpdate
from memplan._executor.link import Link
from memplan._executor.partial_step import PartialStep
from memplan._executor.spent import Spent
from memplan._executor.weights import page_out
from placed_run import IN_BACKWARD, PLACEMENTS, Run
from planned import assert_same, delay_copies
from torch import nn


def outcome(habit, *arguments):
    run = Run(*arguments)
    try:
        if habit not in BEFORE_THE_PLAN:
            run.start()
        habit(run)
        run.see(*run.model.state_dict().values())
        run.see(*(value for state in run.optimizer.state.values() for value in state.values()))
    finally:
        run.stop()
    return run.seen


ALWAYS_RIGHT, RIGHT_IN_STEP, BEFORE_THE_PLAN = [], [], []


def among(*lists):
    return lambda habit: [each.append(habit) for each in lists] and habit


@among(ALWAYS_RIGHT)
def writes_through_state_dict(run):
    for _ in range(3):
        run.step()
        for value in run.model.state_dict().values():
            value.mul_(0.9)


@among(ALWAYS_RIGHT)
def keeps_aliases_past_the_plan(run):
    run.step()
    weights, average = run.model.state_dict(), run.optimizer.state[run.weight]["exp_avg"]
    run.step(2)
    run.see(*weights.values(), average)
    run.stop()
    weights["layers.1.weight"].mul_(0.5)
    run.step()
    run.see(*weights.values(), average)


@among(ALWAYS_RIGHT)
def restores_a_snapshot(run):
    run.step()
    weights, state = copy.deepcopy((run.model.state_dict(), run.optimizer.state_dict()))
    run.step(2)
    run.model.load_state_dict(weights)
    run.optimizer.load_state_dict(state)
    run.step(2)
    run.see(*weights.values())


@among(ALWAYS_RIGHT)
def resumes_from_a_file(run):
    run.step(2)
    torch.save([run.model.state_dict(), run.optimizer.state_dict()], file := io.BytesIO())
    run.step()
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    assert weights["layers.0.weight"].data_ptr() == weights["layers.3.weight"].data_ptr()
    run.model.load_state_dict(weights)
    run.optimizer.load_state_dict(state)
    run.step()
    del state
    run.step(2)


@among(ALWAYS_RIGHT)
def edits_the_optimizers_state(run):
    for number in range(5):
        run.step()
        state = run.optimizer.state[run.weight]
        run.see(state["step"], state["exp_avg"] * run.weight)
        state["exp_avg"][:5].zero_()
        if number == 2:
            state["exp_avg_sq"] = held = torch.ones_like(run.weight)
    run.see(held)
    run.optimizer.state.clear()
    run.step()


@among(ALWAYS_RIGHT)
def edits_the_state_during_backward(run):
    run.step()
    for layer in run.model.layers[1:3]:
        run.optimizer.state[layer.weight]["exp_avg"].add_(1)
    run.weight.register_hook(lambda _: run.optimizer.state[run.weight]["exp_avg"].mul_(0.5).grad)
    run.step(2)


@among(ALWAYS_RIGHT)
def writes_through_data(run):
    for number in range(4):
        run.step()
        for parameter in run.model.parameters():
            if number % 2:
                parameter.data.mul_(0.9)
            else:
                parameter.data = parameter.data * 0.9


@among(ALWAYS_RIGHT)
def swaps_in_an_average(run):
    average = run.weight.detach().clone()
    for _ in range(3):
        run.step()
        average.lerp_(run.weight.detach(), 0.5)
        backup, run.weight.data = run.weight.data, average
        run.see(run.loss(), average)
        run.weight.data = backup
    run.step()
    run.see(backup)


@among(ALWAYS_RIGHT, BEFORE_THE_PLAN)
def takes_an_alias_first(run):
    alias = run.weight.data
    with warnings.catch_warnings(action="ignore"):
        run.start()
    for _ in range(3):
        run.step()
        run.see(alias)
        alias.mul_(0.9)


@among(ALWAYS_RIGHT, BEFORE_THE_PLAN)
def registers_hooks_first(run):
    run.weight.register_hook(lambda gradient: gradient.clamp(min=0))
    run.weight.register_post_accumulate_grad_hook(lambda p: p.grad.add_(1).grad)
    run.step()
    run.start()
    run.step(2)
    run.stop()
    run.step()


@among(ALWAYS_RIGHT)
def registers_gradient_hooks_late(run):
    run.step()
    run.weight.register_post_accumulate_grad_hook(lambda p: run.seen.append(p.grad))
    loss = run.loss()
    for parameter in run.model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: p.grad.clamp_(min=0).grad)
    loss.backward()
    run.optimizer.step()
    run.optimizer.zero_grad()
    run.step(2)


@among(ALWAYS_RIGHT)
def keeps_an_alias_from_a_hook(run):
    aliases = []
    for layer in run.model.layers[:3]:
        layer.weight.register_post_accumulate_grad_hook(lambda p: aliases.append(p.grad.detach()))
    for _ in range(3):
        run.loss().backward()
        while aliases:
            aliases.pop().clamp_(min=0)
        run.optimizer.step()
        run.optimizer.zero_grad()


@among(ALWAYS_RIGHT)
def zeroes_first_and_converts_at_the_end(run):
    run.optimizer = torch.optim.AdamW(run.model.parameters(), eps=1e-3, foreach=True)
    for _ in range(3):
        run.optimizer.zero_grad(set_to_none=False)
        run.loss().backward()
        run.optimizer.step()
    run.model.to(run.device)
    run.stop()
    run.model.double().zero_grad(set_to_none=False)
    run.see(run.weight.grad)


@among(ALWAYS_RIGHT)
def penalizes_its_gradients(run):
    for _ in range(2):
        loss = run.loss()
        # Each thread numbers its own nodes, and the numbers set the order in which the second pass adds.
        with warnings.catch_warnings(action="ignore"), torch.autograd.set_multithreading_enabled(False):
            loss.backward(create_graph=True)
        penalty = run.weight.grad.square().sum()
        run.model.zero_grad()
        (loss + penalty).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()


@among(ALWAYS_RIGHT)
def goes_on_with_lbfgs(run):
    run.step()
    run.optimizer, last = torch.optim.SGD(run.model.layers[2].parameters()), torch.optim.LBFGS([run.weight], max_iter=2)
    last.step(lambda: (run.model.zero_grad(), loss := run.loss(), torch.autograd.backward(loss, inputs=run.weight))[1])


@among(ALWAYS_RIGHT)
def registers_step_hooks_late(run):
    run.step()
    run.optimizer.register_step_pre_hook(lambda *_: run.see(nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)))
    run.optimizer.register_step_post_hook(lambda *_: run.see(run.weight.grad, run.weight))
    run.step(2)


@among(ALWAYS_RIGHT)
def zeroes_in_place_and_skips_a_layer(run):
    for skip in (None, 1, 2, None, 1):
        run.step(skip=skip, set_to_none=False)
    run.see(run.weight.grad)
    run.weight.requires_grad_(False)
    run.step(2, set_to_none=False)


@among(ALWAYS_RIGHT)
def has_a_flat_gradient_buffer(run):
    flat = torch.zeros(2, 128, 128, device=run.device)
    for layer, part in zip(run.model.layers[1:3], flat, strict=True):
        layer.weight.grad = part
    for _ in range(3):
        run.loss().backward()
        run.see(flat.clamp_(min=0))
        run.optimizer.step()
        run.optimizer.zero_grad(set_to_none=False)


@among(ALWAYS_RIGHT)
def changes_its_groups(run):
    groups = run.optimizer.param_groups
    groups[0]["params"] = [p for p in groups[0]["params"] if p is not run.weight]
    run.step(2)
    run.optimizer.add_param_group({"params": [run.weight], "lr": 0.05})
    run.step(2)
    groups.reverse()
    run.step()


@among(ALWAYS_RIGHT)
def freezes_midway(run):
    for trains in (True, False, True):
        run.model.layers[1].requires_grad_(trains)
        run.step(2)


@among(ALWAYS_RIGHT)
def replaces_its_optimizer(run):
    run.step(2)
    old, run.optimizer = run.optimizer, torch.optim.SGD(run.model.parameters(), 0.01, momentum=0.9)
    run.step(2)
    del old
    run.step(2)


@among(ALWAYS_RIGHT)
def has_a_weight_in_two_optimizers(run):
    other = torch.optim.SGD([run.weight], 0.01)
    for _ in range(3):
        run.loss().backward()
        other.step()
        run.optimizer.step()
        run.optimizer.zero_grad()


@among(RIGHT_IN_STEP)
def keeps_old_gradients(run):
    kept = []
    for _ in range(3):
        run.loss().backward()
        kept.append(run.weight.grad)
        run.optimizer.step()
        run.optimizer.zero_grad()
    run.see(*kept)


@among(RIGHT_IN_STEP)
def never_zeroes(run):
    for _ in range(2):
        run.loss().backward()
        run.optimizer.step()


@among(RIGHT_IN_STEP)
def steps_twice(run):
    run.loss().backward()
    run.optimizer.step()
    run.optimizer.step()


@among(RIGHT_IN_STEP)
def skips_a_step(run):
    run.loss().backward()
    run.model.zero_grad()
    run.step()


@among(RIGHT_IN_STEP)
def patches_step(run):
    step = run.optimizer.step
    run.optimizer.step = lambda: (nn.utils.clip_grad_value_(run.model.parameters(), 0.01), step())
    run.step(2)


def before_step(name, action):
    def habit(run):
        run.optimizer.param_groups[0].update(lr=torch.tensor(0.01), betas=[0.9, 0.99], foreach=False)
        run.step()
        run.loss().backward()
        action(run)
        run.optimizer.step()

    habit.__name__ = f"{name}_before_step"
    RIGHT_IN_STEP.append(habit)


for name, action in {
    "reads_a_weight": lambda run: run.see(run.weight),
    "decays_a_weight": lambda run: run.weight.data.mul_(0.5),
    "replaces_a_weight": lambda run: setattr(run.weight, "data", torch.ones_like(run.weight)),
    "saves_the_model": lambda run: torch.save(run.model.state_dict(), io.BytesIO()),
    "saves_the_optimizer": lambda run: run.optimizer.state_dict(),
    "reads_the_count": lambda run: run.see(run.optimizer.state[run.weight]["step"]),
    "resets_momentum": lambda run: run.optimizer.state[run.weight]["exp_avg"].zero_(),
    "clears_the_state": lambda run: run.optimizer.state.clear(),
    "drops_a_gradient": lambda run: setattr(run.weight, "grad", None),
    "zeroes_the_gradients": lambda run: run.optimizer.zero_grad(set_to_none=False),
    "writes_the_rate": lambda run: run.optimizer.param_groups[0]["lr"].mul_(2),
    "sets_the_rate": lambda run: run.optimizer.param_groups[0].update(lr=0.1),
    "edits_the_betas": lambda run: run.optimizer.param_groups[0]["betas"].reverse(),
    "shrinks_a_group": lambda run: run.optimizer.param_groups[0]["params"].pop(),
    "has_a_second_loss": lambda run: run.loss().backward(),
}.items():
    before_step(name, action)


@pytest.fixture(autouse=True)
def slow_copies_and_updates(monkeypatch):
    delay_copies(monkeypatch)
    run = PartialStep.run
    monkeypatch.setattr(PartialStep, "run", lambda step, updates: time.sleep(0.002) or run(step, updates))


@pytest.mark.parametrize("habit", ALWAYS_RIGHT + RIGHT_IN_STEP, ids=lambda habit: habit.__name__)
@pytest.mark.parametrize("in_backward", [False, True], ids=["in_step", "in_backward"])
def test_a_habit_gives_the_right_result_or_an_error_at_its_line(torch_device, habit, in_backward):
    expected = outcome(habit, torch_device)
    for placement, (*_, update) in (IN_BACKWARD if in_backward else PLACEMENTS).items():
        if in_backward and habit in RIGHT_IN_STEP:
            with pytest.raises(Unsupported, match=r"(test_state_guards|placed_run)\.py:\d+: .*plan again"):
                outcome(habit, torch_device, placement, in_backward)
        else:
            tolerance = 0 if update == "gpu" or torch_device.type == "cpu" else 1e-3
            assert_same(outcome(habit, torch_device, placement, in_backward), expected, tolerance)


def test_an_update_on_the_cpu_keeps_the_groups_that_it_started_with(torch_device, monkeypatch):
    gather = CpuUpdate._gather
    monkeypatch.setattr(CpuUpdate, "_gather", lambda update: time.sleep(0.05) or gather(update))
    habit = next(each for each in RIGHT_IN_STEP if each.__name__ == "shrinks_a_group_before_step")
    with pytest.raises(Unsupported, match="plan again"):
        outcome(habit, torch_device, "paged_cpu", True)


def test_an_optimizer_that_writes_to_its_gradients(torch_device):
    def habit(run):
        run.optimizer = torch.optim.SGD(run.model.parameters(), 0.01, momentum=0.9, nesterov=True, foreach=True)
        for _ in range(3):
            run.loss().backward()
            run.optimizer.step()

    assert_same(outcome(habit, torch_device, "host"), outcome(habit, torch_device))


def test_an_optimizer_that_is_not_stepped_yet_is_refused(torch_device):
    def habit(run):
        parameters = run.optimizer.param_groups[0]["params"]
        backbone = torch.optim.AdamW([parameters.pop(2), parameters.pop(2)])
        run.step(2)
        assert not backbone.state

    assert_same(outcome(habit, torch_device, "host"), outcome(habit, torch_device))
    for placement in IN_BACKWARD:
        with pytest.raises(Unsupported, match=r"(test_state_guards|placed_run)\.py:\d+: .* before step\(\)"):
            outcome(habit, torch_device, placement, True)


def test_a_replaced_optimizer_is_freed_and_the_new_one_updates_in_the_backward_pass(torch_device):
    run = Run(torch_device, "host", in_backward=True)
    run.start()
    run.step()
    old, run.optimizer = weakref.ref(run.optimizer), torch.optim.SGD(run.model.parameters())
    gc.collect()
    assert old() is None
    run.loss().backward()
    assert isinstance(run.weight.grad, Spent)
    run.optimizer.step()
    run.stop()


def test_a_tensor_that_was_assigned_to_data_cannot_silently_part_from_the_weight(torch_device):
    def habit(run):
        run.weight.data = shadow = run.weight.detach().clone()
        run.step()
        run.see(shadow)

    with pytest.raises(Unsupported, match=r"(test_state_guards|placed_run)\.py:\d+: .*assign a clone"):
        outcome(habit, torch_device, "host")


def test_warnings_name_a_weight_that_stays_and_an_update_without_its_step(torch_device):
    run = Run(torch_device, "host", in_backward=True)
    alias = run.weight.detach()
    with pytest.warns(UserWarning, match=r"leaves M\.layers\.1\.weight on the GPU"):
        run.start()
    assert alias.data_ptr() == run.weight.data_ptr()
    run.loss().backward()
    with pytest.warns(UserWarning, match="not followed by step"):
        run.stop()


def test_an_alias_of_a_spilled_weight_follows_it(torch_device):
    def found(placement):
        run = Run(torch_device, placement)
        if placement:
            page_out(run.weight, Link(run.weight.device))
        alias = run.weight.data
        run.start()
        run.step(2)
        run.stop()
        return alias.clone()

    for placement in ("host", "resident"):
        assert_same(found(placement), found(None))

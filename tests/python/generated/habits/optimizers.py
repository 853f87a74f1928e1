"""Optimizers that are used in another way than backward(), step(), zero_grad()."""

import torch

from generated.habits.registry import habit


@habit
def zero_in_place(s):
    s.zero = lambda: s.optimizer.zero_grad(set_to_none=False)


@habit
def never_zero(s):
    s.zero = lambda: None


@habit
def zero_before_backward(s):
    s.zero = lambda: None
    s.at("loss")(s.model.zero_grad)


@habit
def zero_one_layer_after_backward(s):
    s.at("before step")(s.model.blocks[0].zero_grad)


@habit
def layer_unused_in_odd_steps(s):
    s.at("start")(lambda: setattr(s.model, "skipped", 1 if s.step % 2 else None))


@habit
def layer_unused_with_gradients_zeroed_in_place(s):
    zero_in_place(s)
    layer_unused_in_odd_steps(s)


@habit
def odd_steps_skipped(s):
    s.update = lambda update=s.update: s.step % 2 or update()


def _second_optimizer(s):
    """Moves the first block's parameters to an optimizer of their own."""
    first, group = set(s.model.blocks[0].parameters()), s.optimizer.param_groups[0]
    moved = [p for p in group["params"] if p in first]
    group["params"] = [p for p in group["params"] if p not in first]
    return s.make_optimizer([{"params": moved}])


@habit(is_setup=True)
def two_optimizers(s):
    second = _second_optimizer(s)
    s.at("after step")(second.step)


@habit(is_setup=True)
def second_optimizer_not_stepped_yet(s):
    second = _second_optimizer(s)
    s.at("after step")(lambda: s.step >= 2 and second.step())


@habit(is_setup=True)
def parameter_group_added_late(s):
    late = _second_optimizer(s).param_groups[0]["params"]
    s.at("start")(lambda: s.step == 2 and s.optimizer.add_param_group({"params": late, "lr": 0.02}))


@habit
def optimizer_made_again(s):
    s.optimizer = s.make_optimizer([{"params": group["params"]} for group in s.optimizer.param_groups])


@habit
def closure(s):
    s.uses_closure = True


@habit
def scheduler(s):
    schedule = torch.optim.lr_scheduler.ExponentialLR(s.optimizer, 0.7)
    s.at("after step")(schedule.step)


@habit
def rate_set_before_step(s):
    @s.at("before step")
    def set_rate():
        for group in s.optimizer.param_groups:
            group["lr"] = 0.02 / (1 + s.step)


@habit
def accumulation(s):
    s.passes = 2


@habit
def step_hook_reads_gradients(s):
    s.optimizer.register_step_pre_hook(lambda *_: s.see("gradients in hook", s.gradients()))


@habit
def clip_norm(s):
    s.at("before step")(lambda: s.see("norm", torch.nn.utils.clip_grad_norm_(s.model.parameters(), 0.2)))


@habit
def clip_value(s):
    s.at("before step")(lambda: torch.nn.utils.clip_grad_value_(s.model.parameters(), 0.01))

"""Reads and writes through another tensor that shares the memory."""

import torch

from generated.habits.registry import habit


@habit
def shrink_through_state_dict(s):
    @s.at("after step")
    def shrink():
        for value in s.model.state_dict().values():
            value.mul_(0.9)


@habit
def state_dict_kept_and_read_later(s):
    kept = s.model.state_dict()
    s.at("end")(lambda: s.see("kept state_dict", kept))


@habit
def clamp_weights_through_data(s):
    @s.at("after step")
    def clamp():
        for parameter in s.model.parameters():
            parameter.data.clamp_(-0.25, 0.25)


@habit
def replace_weight_data(s):
    @s.at("after step")
    def replace():
        weight = s.model.blocks[0].mlp.down.weight
        weight.data = weight.data * 0.9


@habit
def weight_view_kept(s):
    row = s.model.blocks[2].mix.weight.detach()[0]
    s.at("after step")(lambda: s.see("row", row.mul_(0.5)))


@habit
def head_data_written_before_loss(s):
    s.at("logits")(lambda: s.model.head.weight.data.mul_(0.9))


@habit
def weight_data_written_before_backward(s):
    s.at("loss")(lambda: [each.weight.data.mul_(0.9) for each in (s.model.blocks[0].mlp.down, s.model.head)])


@habit
def hidden_data_written_before_loss(s):
    s.at("start")(lambda: setattr(s.model, "keeps_hidden", True))
    s.at("logits")(lambda: s.model.hidden.data.mul_(0.5))


@habit(needs_whole_batch=True)
def buffer_data_written_in_forward(s):
    def track(mlp, inner):
        mlp.shift.data.mul_(0.9).add_(inner.detach().mean((0, 1)), alpha=0.1)
        return inner

    s.model.blocks[1].mlp.extras += (track,)


@habit
def buffer_data_written_before_backward(s):
    s.at("loss")(lambda: s.model.blocks[1].mlp.shift.data.add_(0.1))


@habit
def activation_data_written_in_forward(s):
    def clamp(_, inner):
        inner.data.clamp_(max=0.5)
        return inner

    s.model.blocks[0].mlp.extras += (clamp,)


@habit
def activation_data_written_before_backward(s):
    kept = []
    s.model.blocks[0].mlp.down.register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0]))

    @s.at("loss")
    def quantise():
        while kept:
            kept.pop().data.mul_(4).round_().div_(4)


@habit
def scale_gradients_through_data(s):
    s.at("before step")(lambda: [gradient.data.mul_(0.5) for gradient in s.gradients()])


@habit
def gradient_kept_past_step(s):
    kept = []
    s.at("before step")(lambda: kept.append(s.model.head.weight.grad))
    s.at("end")(lambda: s.see("kept gradients", kept))


def _moments(optimizer):
    states = (optimizer.state.get(p, {}) for group in optimizer.param_groups for p in group["params"])
    return [state[key] for state in states for key in ("exp_avg", "momentum_buffer") if key in state]


@habit
def decay_optimizer_state(s):
    s.at("after step")(lambda: [moment.mul_(0.5) for moment in _moments(s.optimizer)])


@habit
def read_optimizer_state(s):
    s.at("after step")(lambda: s.see("moments", _moments(s.optimizer)))


@habit
def optimizer_state_kept_and_read_later(s):
    kept = _moments(s.optimizer)
    s.at("end")(lambda: s.see("kept moments", kept))


@habit
def reset_optimizer_state(s):
    s.optimizer.state.clear()


@habit
def replace_optimizer_state_entries(s):
    for state in s.optimizer.state.values():
        for key in state.keys() & {"exp_avg", "momentum_buffer"}:
            state[key] = torch.zeros_like(state[key])

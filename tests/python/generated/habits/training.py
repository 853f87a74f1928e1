"""Common additions to a training loop."""

import functools
import io

import torch

from generated.habits.registry import habit


def _ema(s, moment):
    pairs = [(p.detach().clone(), p) for p in s.model.parameters()]
    s.at(moment)(lambda: [average.lerp_(p.detach(), 0.5) for average, p in pairs])
    s.at("end")(lambda: s.see("average", [average for average, _ in pairs]))


@habit
def ema_after_step(s):
    _ema(s, "after step")


@habit
def ema_before_step(s):
    _ema(s, "before step")


@habit(is_setup=True)
def tied_weights(s):
    s.model.head.weight = s.model.embed.weight


@habit
def weight_penalty(s):
    @s.at("loss")
    def add():
        s.loss = s.loss + 0.01 * sum(p.square().sum() for p in s.model.parameters())


@habit
def two_forward_passes(s):
    @s.at("loss")
    def add():
        s.loss = s.loss + s.forward(s.batch()).square().mean()


@habit
def two_backward_passes(s):
    s.retains_graph = True
    s.at("after backward")(lambda: s.loss.square().backward(retain_graph=True))


@habit
def gradients_read_with_autograd(s):
    @s.at("loss")
    def read():
        s.see("gradient", torch.autograd.grad(s.loss, s.model.embed.weight, retain_graph=True))


@habit
def freeze(s):
    s.model.blocks[1].requires_grad_(False)


@habit(is_setup=True)
def unfreeze_midway(s):
    s.model.blocks[0].requires_grad_(False)
    s.at("start")(lambda: s.step == 2 and s.model.blocks[0].requires_grad_(True))


@habit
def resume_from_checkpoint(s):
    @s.at("start")
    def save_and_roll_back():
        torch.save([s.model.state_dict(), s.optimizer.state_dict()], file := io.BytesIO())
        s.model.head.bias.data.add_(1)
        s.model.blocks[0].mix.weight.data.add_(1)
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        s.model.load_state_dict(weights)
        s.optimizer.load_state_dict(state)


@habit
def evaluation(s):
    @s.at("after step")
    @torch.no_grad()
    def evaluate():
        s.model.eval()
        s.see("last logits", s.forward(s.batch())[:, -1])
        s.model.train()


@habit(needs_whole_batch=True)
def dropout(s):
    for block in s.model.blocks:
        block.mlp.drop.p = 0.2


@habit(needs_exact=True)
def autocast(s):
    s.precision = functools.partial(torch.autocast, s.device.type, torch.bfloat16)

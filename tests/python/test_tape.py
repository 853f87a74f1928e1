"""Whatever a block does, recomputing and offloading it gives the same gradients."""

import collections
import copy
import random

import pytest
import torch
import torch.nn.functional as F
from memplan import Plan
from memplan._torch.internals import unobserved
from planned import assert_same, plan_for
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

SIDE = 8
pytestmark = pytest.mark.filterwarnings("ignore:the plan recomputes or offloads")


class Doubled(torch.autograd.Function):
    """As a foreign kernel does, it overwrites its input unseen and returns it."""

    @staticmethod
    def forward(ctx, x):
        with unobserved():
            x.data.mul_(2)
        return x

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream


class HalvedSines(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        return result / 2 if op is torch.ops.aten.sin.default else result


def written_through_data(a, b):
    total = a + b
    total.data.sub_(1)
    return total


def written_in_part(a, b):
    total = a + b
    total[1:3].mul_(0.5)
    return total


def written_after_a_read(a, b):
    total = a + b
    shifted = total + 1
    total.sub_(2)
    return shifted * total


def written_as_a_list(a, b):
    parts = [a + 1, b + 2]
    torch._foreach_add_(parts, 1.0)
    return parts[0] * parts[1]


def under_a_mode(a, b):
    total = a + b
    with HalvedSines():
        return total.sin()


def with_an_inner_backward(a, b):
    return torch.autograd.grad((a * b).sin().sum(), a, create_graph=True)[0]


def with_inference(a, b):
    with torch.inference_mode():
        constant = b * 2
    return a + constant


def under_autocast(a, b):
    with torch.autocast(a.device.type, torch.bfloat16):
        return F.bilinear(a, b, (a @ b).float().expand(SIDE, -1, -1)).float()


def with_its_own_generator(a, b):
    return a * torch.rand(SIDE, SIDE, device=a.device, generator=torch.Generator(a.device).manual_seed(1))


MOVES = [
    torch.add,
    torch.mul,
    torch.mm,
    lambda a, b: (a + b).relu_(),
    lambda a, b: (a * 0.5).add_(b).t(),
    lambda a, b: (a.half() * 0.3 + b[0, 0]).float(),
    lambda a, b: torch.cat([a, b])[3 : 3 + SIDE],
    lambda a, b: a[torch.arange(SIDE, device=a.device).flip(0), :],
    lambda a, b: F.dropout(a, 0.3) + F.rrelu(b, training=True),
    lambda a, b: a * torch.randn_like(b),
    lambda a, b: F.layer_norm(a, (SIDE,), b[0], b[1]),
    lambda a, b: F.instance_norm(a[None], a.new_zeros(SIDE), a.new_ones(SIDE))[0],
    lambda a, b: (torch.complex(a, b).conj() * b).imag,
    lambda a, b: torch.sparse.mm(torch.eye(SIDE, device=a.device).to_sparse(), a),
    lambda a, b: torch.vmap(torch.mul)(a, b),
    lambda a, b: a.sort(1).values * b.max(1, keepdim=True).values,
    lambda a, b: Doubled.apply(a + b),
    written_through_data,
    written_in_part,
    written_after_a_read,
    written_as_a_list,
    under_a_mode,
    with_an_inner_backward,
    with_inference,
    under_autocast,
    with_its_own_generator,
]


class Program(nn.Linear):
    def __init__(self, moves, seed):
        super().__init__(SIDE, SIDE)
        self.moves, self.seed = moves, seed

    def forward(self, x):
        rng, values = random.Random(self.seed), [x * self.bias, super().forward(x)]
        for move in self.moves:
            result = move(*rng.choices(values[-3:], k=2))
            values.append(result * result.sin() + values[-1].cos())
        return values[-1].tanh()


def gradients(model, x):
    torch.manual_seed(0)
    loss, weights = model(x).square().sum(), list(model.parameters())
    first = torch.autograd.grad(loss, weights, retain_graph=True)
    return first, torch.autograd.grad(loss, weights), torch.rand(4, device=x.device)


def plan_with(model, recompute=(), offload=()):
    choices = {"recompute": list(recompute), "offload": list(offload)}
    segments = [{"module": name} | choices for name, _ in model.named_modules(prefix="M")]
    return Plan(plan_for(model).to_dict() | {"segments": segments})


def check(model, device, seed, gradients=gradients):
    rng, x = random.Random(seed), torch.randn(SIDE, SIDE, device=device)
    expected = gradients(copy.deepcopy(model.to(device)), x.clone())
    with torch.autograd.profiler.profile() as run:
        copy.deepcopy(model)(x.clone())
    counts = collections.Counter(op.name.removeprefix("aten::") for op in run.function_events)
    ops = [f"{name}#{i}" for name, count in (counts | collections.Counter(saved=200)).items() for i in range(count)]
    values = [op + suffix for op in ops for suffix in ("", ".1", "<0", "<1")]
    for recomputed, offloaded in ((1, 0), (0, 1), (0.8, 0.5), (0.5, 0.5)):
        recompute = [key for key in ops if rng.random() < recomputed]
        planned = copy.deepcopy(model)
        with plan_with(model, recompute, [key for key in values if rng.random() < offloaded]).apply(planned):
            assert_same(gradients(planned, x.clone()), expected)


@pytest.mark.parametrize("seed", range(len(MOVES)))
def test_random_programs(torch_device, seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    programs = [Program([MOVES[seed], *rng.choices(MOVES, k=3)], rng.random()) for _ in range(4)]
    check(nn.Sequential(*programs), torch_device, seed)


def fused_step(tensor):
    (parameter := nn.Parameter(tensor.data)).grad = torch.ones_like(tensor)
    torch.optim.SGD([parameter], 0.25, fused=True).step()


def as_statistics(tensor):
    row = tensor.data.as_strided((SIDE,), (1,))
    F.batch_norm(torch.ones(2, SIDE, device=row.device), row, torch.ones_like(row), training=True)


def in_inference_mode(tensor):
    alias = tensor.data
    with torch.inference_mode():
        alias.mul_(0.75)


def assign_data(tensor):
    tensor.data = tensor.data * 0.5


def assign_data_and_write(tensor):
    old, tensor.data = tensor.data, tensor.data * 0.5
    old.add_(1)
    tensor.data.add_(2)


# None of these changes the tensor's version, so autograd never objects.
UNVERSIONED = [
    lambda t: t.data.mul_(0.9).add_(0.1),
    lambda t: t.data[1:3].zero_(),
    lambda t: torch.sin(t.data, out=t.data),
    lambda t: torch._foreach_mul_([t.data], 0.5),
    lambda t: t.data.resize_(4 * SIDE * SIDE)[: SIDE * SIDE].fill_(0.5),
    lambda t: t.data.set_(t.data * 2),
    lambda t: t.new_empty(0).set_(t.untyped_storage()).neg_(),
    fused_step,
    as_statistics,
    in_inference_mode,
    assign_data,
    assign_data_and_write,
]
# These do, so they go only to tensors that are read and not saved.
VERSIONED = [
    lambda t: t.detach().mul_(0.9),
    lambda t: t[1].add_(1),
    lambda t: t.t_(),
    lambda t: t.set_(t * 2),
    lambda t: t.resize_(4 * SIDE * SIDE).fill_(2).resize_(SIDE, SIDE),
    lambda t: (assign_data(t), t.add_(1)),
]


class Scribbles(torch.autograd.Function):
    """Its backward reuses the memory of what it saved, as fused losses do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(saved := x.detach())
        return saved * 2

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0].data.mul_(0.5)


class Habits(nn.Linear):
    """It leaves its activations, weights and buffers where later code can write to them."""

    def __init__(self, seed, write):
        super().__init__(SIDE, SIDE)
        self.seed, self.write, self.exposed, self.may_assign = seed, write, [], True
        self.register_buffer("average", torch.randn(SIDE, SIDE))
        self.register_buffer("offset", torch.randn(SIDE, SIDE))
        self.register_buffer("phase", torch.randn(SIDE, SIDE))
        self.scale = torch.tensor(0.5)  # on the CPU, whatever the device

    def disturb(self, rng):
        if rng.random() < 0.3:
            rng.choice(VERSIONED)(self.offset)
        elif rng.random() < 0.1:
            self.scale.data.add_(0.25)
        elif self.exposed:
            write, tensor = rng.choice([self.write, *rng.choices(UNVERSIONED)]), rng.choice(self.exposed)
            if self.may_assign or write not in (assign_data, assign_data_and_write):
                write(tensor)

    def forward(self, x):
        rng, values = random.Random(self.seed), [x * self.bias, super().forward(x)]
        self.exposed += [x, self.weight, self.bias, self.average, self.phase]
        moves = [
            torch.mul,
            torch.mm,
            lambda a, b: (a + self.offset).sin() + b,
            lambda a, b: (a - self.average).tanh() * self.average,
            lambda a, b: (a + self.scale).cos() * self.weight,
            lambda a, b: a + torch._neg_view(self.phase),
            lambda a, b: (a + b).relu_(),
            lambda a, b: F.layer_norm(a, (SIDE,), self.bias),
            lambda a, b: Scribbles.apply(a) + (a + 1).sin(),
        ]
        for move in rng.choices(moves, k=6):
            values.append(result := move(*rng.choices(values[-3:], k=2)))
            values.append((result + 1).sin() + result.cos())
            self.exposed += [each for each in values[-2:] if rng.random() < 0.4]
            if rng.random() < 0.4:
                self.disturb(rng)
            if rng.random() < 0.15:
                values[-1].register_hook(lambda _, seed=rng.random(): self.disturb(random.Random(seed)))  # noqa: B008
        return values[-1].tanh()


def gradients_with_habits(model, x):
    """It writes after the forward pass, between backward passes, and before a second derivative."""
    rng, weights, results = random.Random(model[0].seed), list(model.parameters()), []
    for layer in model:
        layer.exposed = model[0].exposed
    loss = model(x).square().sum()
    for create_graph in (False, True, False):
        for layer in rng.choices(model, k=4):
            layer.disturb(rng)
        for layer in model if create_graph else ():
            layer.may_assign = False  # from here on, that is an error
        # Some are written and then dropped, and some dropped unwritten.
        model[0].exposed[:] = [each for each in model[0].exposed if create_graph or rng.random() < 0.7]
        found = torch.autograd.grad(loss, weights, retain_graph=True, create_graph=create_graph, materialize_grads=True)
        results.append([each.detach().clone() for each in found])
        if create_graph:
            loss = loss + sum(each.square().sum() for each in found)
    assert all(each.isfinite().all() for found in results for each in found)
    return results, dict(model.state_dict())


@pytest.mark.parametrize("seed", range(2 * len(UNVERSIONED)))
def test_random_programs_that_write_to_what_backward_needs(torch_device, seed):
    torch.manual_seed(seed)
    layers = [Habits(3 * seed + i, UNVERSIONED[seed % len(UNVERSIONED)]) for i in range(3)]
    check(nn.Sequential(*layers), torch_device, seed, gradients_with_habits)


def test_a_write_through_data_that_is_not_recomputed_is_not_lost(torch_device):
    model = nn.Sequential(Program([written_through_data], 0)).to(torch_device)
    x = torch.randn(SIDE, SIDE, device=torch_device)
    expected = gradients(model, x)
    with plan_with(model, ["add#0"]).apply(model):
        assert_same(gradients(model, x), expected)


@pytest.mark.parametrize(("recompute", "offload"), [(["sin#0"], []), ([], ["sin#0"]), ([], [])])
def test_what_is_recomputed_or_offloaded_is_freed(torch_device, recompute, offload):
    class Sines(nn.Linear):
        def forward(self, x):
            self.inner = StorageWeakRef((sines := super().forward(x).sin()).untyped_storage())
            return sines.cos()

    model = nn.Sequential(Sines(SIDE, SIDE)).to(torch_device)
    with plan_with(model, recompute, offload).apply(model):
        result = model(torch.ones(SIDE, device=torch_device))
        assert result.grad_fn and model[0].inner.expired() == bool(recompute or offload)


@pytest.mark.parametrize("has_backward", [True, False])
def test_a_chain_of_recipes_may_be_longer_than_the_stack(has_backward):
    class Chain(nn.Linear):
        def forward(self, x):
            for _ in range(50_000):
                x = x + 1
            return super().forward(x)

    model = nn.Sequential(Chain(1, 1))
    with plan_with(model, (f"add#{i}" for i in range(50_000))).apply(model):
        result = model(torch.zeros(1, 1))
        if has_backward:
            result.backward()
            assert model[0].weight.grad == 50_000
        saved = result.grad_fn
        del result, saved
        assert model(torch.zeros(1, 1)).requires_grad


@pytest.mark.gpu
def test_running_out_of_memory_in_a_recomputation_raises_torch_s_error():
    class Wide(nn.Linear):
        def forward(self, x):
            return super().forward(x).repeat(1 << 25).sin().sum()

    model = nn.Sequential(Wide(SIDE, SIDE)).cuda()
    with plan_with(model, ["repeat#0"]).apply(model):
        loss = model(torch.ones(SIDE, device="cuda"))
        torch.cuda.empty_cache()
        room = torch.cuda.memory_reserved() + (256 << 20)
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
        with pytest.raises(torch.OutOfMemoryError):
            loss.backward()

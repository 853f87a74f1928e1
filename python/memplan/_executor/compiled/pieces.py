"""A backend for torch.compile that fuses only the pointwise stretches of a graph.

Inductor leaves matrix products and attention to the same libraries as eager mode does. So they stay ordinary ops here,
with a compiled *piece* between them, and a plan can keep, offload or recompute the result of each by itself.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from memplan._base.patching import Function
from memplan._torch.compiler import compilable, gradients_laid_out_as_results
from memplan._torch.internals import is_dense


def _ops(names: str) -> set[object]:
    """The targets that these have in a graph, as methods and as functions."""
    words = names.split()
    return {*words, *(getattr(owner, word) for word in words for owner in (torch, F, operator) if hasattr(owner, word))}


_VIEWS = _ops(
    "chunk contiguous expand flatten getitem narrow permute reshape size split squeeze t transpose unbind unflatten "
    "unsqueeze view view_as"
)
_FUSED = _ops(
    "abs add bfloat16 cat clamp clip clone cos div elu erf exp float gelu group_norm half hardswish layer_norm "
    "leaky_relu log log_softmax masked_fill mean mish mul neg normalize pow reciprocal relu rms_norm rsqrt sigmoid "
    "silu sin softmax softplus sqrt square stack sub sum tanh to truediv type_as var where"
)
# These write to no operand, so the ops around them may change places. Dropout stays eager to keep its draws.
_PRODUCTS = _ops(
    "addmm baddbmm bmm conv1d conv2d conv3d dropout einsum embedding linear matmul mm scaled_dot_product_attention"
)

_compiled: dict[str, Function] = {}  # by their code, so that all layers share them


def _is_among(node: fx.Node, ops: set[object]) -> bool:
    if node.op not in ("call_function", "call_method") or node.target not in ops:
        return False
    # These functions may be given `inplace` by position, as their last argument.
    is_functional = getattr(node.target, "__module__", "") == F.__name__
    in_place = node.kwargs.get("inplace") or (is_functional and bool(node.args) and node.args[-1] is True)
    return not in_place and "out" not in node.kwargs


def _split(nodes: list[fx.Node], wanted: Iterable[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """Those that are wanted or that a wanted one depends on, and the others. Both keep their order."""
    needed = set(wanted)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in nodes if node in needed], [node for node in nodes if node not in needed]


def stretches(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """All its nodes, in groups and in an order that gives the same results.

    A fusible op waits until a product needs it, so that it meets as many others as it can. An unknown op may write to
    anything, or change a mode such as autocast, so nothing waits past one.
    """
    waiting: list[fx.Node] = []
    for node in graph.nodes:
        if _is_among(node, _FUSED) or _is_among(node, _VIEWS):
            waiting.append(node)
            continue
        is_pure = node.op in ("placeholder", "get_attr") or _is_among(node, _PRODUCTS)
        due, waiting = _split(waiting, node.all_input_nodes if is_pure else waiting)
        # Views that lead to no fusible op cost nothing in eager mode.
        yield from _split(due, (each for each in due if _is_among(each, _FUSED)))
        yield [node]


def compile_piece(function: Function) -> Function:
    return torch.compile(function)


def _as_function(piece: fx.GraphModule) -> Function:
    def run(*tensors: Any) -> Any:
        return piece.forward(*tensors)

    # Dynamo files a function's graphs under its code, and takes other shapes for a sign that they vary.
    run.__code__ = run.__code__.replace(co_name=f"piece_{len(_compiled)}")
    return compilable(run)


def _is_dense(node: fx.Node) -> bool:
    example = node.meta.get("example_value")
    return isinstance(example, torch.Tensor) and is_dense(example)


def _piece_of(nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]) -> Function:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
    for node in nodes:
        args, kwargs = fx.map_arg(node.args, copies.__getitem__), fx.map_arg(node.kwargs, copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs)
    graph.output(tuple(copies[node] for node in outputs))
    piece = fx.GraphModule(torch.nn.Module(), graph)
    if piece.code not in _compiled:
        _compiled[piece.code] = compile_piece(_as_function(piece))
    compiled = _compiled[piece.code]
    # Attention's gradients come transposed, as its operands are. No gradient can lie as an expanded result does.
    settings = gradients_laid_out_as_results if all(map(_is_dense, outputs)) else contextlib.nullcontext

    # A graph's code refers to a function by its name, and a compiled one has the name of its original.
    def run_piece(*tensors: Any) -> Any:
        with settings():
            return compiled(*tensors)

    return run_piece


def fuse_between_products(module: fx.GraphModule, _: object) -> Function:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for nodes in stretches(module.graph):
        if sum(_is_among(node, _FUSED) for node in nodes) < 2:
            for node in nodes:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            continue
        inputs = list(dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in nodes))
        outputs = [node for node in nodes if any(user not in nodes for user in node.users)]
        results = graph.call_function(_piece_of(nodes, inputs, outputs), tuple(copies[node] for node in inputs))
        copies |= {node: graph.call_function(operator.getitem, (results, i)) for i, node in enumerate(outputs)}
    return fx.GraphModule(module, graph).forward

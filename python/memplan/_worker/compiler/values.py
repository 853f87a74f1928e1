"""Keeps the values of masks, lengths and counters that pass through compiled code.

A fused kernel computes nothing. So the part of the graph that leads to such results also runs eagerly, outside the
trace. There the usual rules say which values are known, and guess the rest.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import fx

from memplan._base.patching import Function, wrap
from memplan._torch.internals import unobserved
from memplan._worker.device.identities import off_device

_compiling = threading.local()


def _holds_integers(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return isinstance(value, torch.Tensor) and value.is_cuda and not value.is_floating_point()


def _ancestors(node: fx.Node) -> set[fx.Node]:
    found, waiting = {node}, [node]
    while waiting:
        waiting += (fresh := set(waiting.pop().all_input_nodes) - found)
        found |= fresh
    return found


def _is_plain(node: fx.Node) -> bool:
    """Whether it can run a second time, and with only its code at hand."""
    target: Any = node.target
    if isinstance(target, torch._ops.OpOverload):
        return target.namespace in ("aten", "prims") and not target._schema.is_mutable
    return node.op == "placeholder" or getattr(target, "__module__", "") in ("_operator", "math", "torch")


def _slice(graph: fx.Graph) -> str | None:
    """Code that takes the graph's inputs, and returns the new values of some of its outputs and of its inputs."""
    inputs, end = graph.find_nodes(op="placeholder"), graph.output_node()
    outputs: Any = end.args[0]
    wanted: dict[tuple[str, int], Any] = {
        ("output", index): outputs[index]
        for index in end.meta.get("user_visible_output_idxs", range(len(outputs)))
        if outputs[index] not in inputs
    }
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        if write.args[0] in inputs:
            wanted["input", inputs.index(write.args[0])] = write.args[1]
    needs = {place: _ancestors(node) for place, node in wanted.items() if _holds_integers(node)}
    needs = {place: nodes for place, nodes in needs.items() if all(map(_is_plain, nodes))}
    if not needs:
        return None
    kept, part = set(inputs).union(*needs.values()), fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node in kept:
            copies[node] = part.node_copy(node, copies.__getitem__)
            copies[node].type = None
    part.output(tuple((*place, copies[wanted[place]]) for place in needs))
    return part.python_code("self").src


def _note_slices(module: Any) -> None:
    # Inductor goes on to rewrite the graph in place.
    @wrap(module, "fx_codegen_and_compile")
    def _(compile_graph: Function, graph: Any, *args: Any, **kwargs: Any) -> Any:
        _compiling.code = None if kwargs.get("is_backward") else _slice(graph.graph)
        return compile_graph(graph, *args, **kwargs)


_functions: dict[str, Function] = {}


def _function_of(code: str) -> Function:
    if code not in _functions:
        names = {name: each.obj for name, each in fx.graph._custom_builtins.items()}
        exec(compile(code, "<frozen compiled graph>", "exec"), names)
        _functions[code] = names["forward"]
    return _functions[code]


def _run_slices(output: Any) -> None:
    # As an attribute, the code goes into the cache with its graph.
    @wrap(output.CompiledFxGraph, "__init__")
    def _(initialize: Function, graph: Any, *args: Any, **kwargs: Any) -> None:
        initialize(graph, *args, **kwargs)
        graph.memplan_values = getattr(_compiling, "code", None)

    @wrap(output.CompiledFxGraph, "__call__")
    def _(call: Function, graph: Any, inputs: Any) -> Any:
        if not (code := getattr(graph, "memplan_values", None)):
            return call(graph, inputs)
        with unobserved(), off_device():
            # A result may be a view of an input, which has to be freed when the graph frees it.
            found = [(kind, index, value.clone()) for kind, index, value in _function_of(code)(None, *inputs)]
        written = {index: inputs[index] for kind, index, _ in found if kind == "input"}
        results = call(graph, inputs)
        with unobserved(), off_device():
            for kind, index, value in found:
                target = written[index] if kind == "input" else results[index]
                if 0 not in target.stride():
                    target.data.copy_(value)
        return results


HOOKS: dict[str, Function] = {
    "torch._inductor.compile_fx": _note_slices,
    "torch._inductor.output_code": _run_slices,
}

"""Gives compiled code's tensors their op, module and line, through a marker before each kernel in the wrapper."""

from __future__ import annotations

import builtins
import re
import threading
from typing import Any

from memplan._base.patching import Function, replace, wrap
from memplan._base.sources import classify
from memplan._native import _tracer

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_ROOT = re.compile(r"^\w+(\['args'\])?\[[^]]*\](\.__\w+__)*")
_CHILD = re.compile(r"\._modules\['([^']*)'\]|\[(\d+)\]")

# The site and the module from which the running graph was called.
_running = threading.local()


def _dotted(source: str) -> str:
    """L['self']._modules['layers'][0].mlp becomes .layers.0.mlp"""
    return _CHILD.sub(lambda found: f".{found[1] or found[2]}", _ROOT.sub("", source))


def _module_of(node: Any) -> tuple[str, str]:
    """Its path from the module whose code was compiled, and its name if a plain function was."""
    stack = list((node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}).values())
    if not stack:
        return "", ""
    (outermost, kind), path = stack[0], _dotted(stack[-1][0])
    return path, getattr(kind, "__name__", str(kind).rpartition(".")[2]) + path.removeprefix(_dotted(outermost))


def _lines_of(node: Any) -> tuple[str, str]:
    """The user's innermost line, and the innermost one of a library that it calls."""
    library = ""
    for file, number in reversed(_FRAME.findall(node.stack_trace or "")):
        shown, is_users = classify(file)
        if is_users:
            return f"{shown}:{number}", library
        library = library or (shown and f"{shown}:{number}")
    return "", library


def _mark(op: str, path: str, name: str, line: str, library_line: str) -> None:
    if graph := getattr(_running, "graph", None):
        site, module = graph
        _tracer.set_origin(site, op, module + path if module else name, line, library_line)


def _write_markers(wrapper: Any) -> None:
    replace(builtins, _memplan_origin=_mark)

    # The scheduler calls this before each kernel, with the last of the nodes that were fused into it.
    @wrap(wrapper.PythonWrapperCodegen, "enter_context")
    def _(enter: Function, code: Any, node: Any) -> None:
        enter(code, node)
        op = getattr(node.meta.get("original_aten", node.target), "name", None)
        origin = (op().partition(".")[0] if callable(op) else "", *_module_of(node), *_lines_of(node))
        code.writeline(f"_memplan_origin{origin!r}")


def _follow_graphs(output: Any) -> None:
    replace(builtins, _memplan_origin=_mark)

    @wrap(output.CompiledFxGraph, "__call__")
    def _(call: Function, graph: Any, inputs: Any) -> Any:
        _tracer.clear_origin()
        outer, _running.graph = getattr(_running, "graph", None), _tracer.enter_graph()
        try:
            return call(graph, inputs)
        finally:
            _running.graph = outer
            _tracer.clear_origin()


HOOKS: dict[str, Function] = {
    "torch._inductor.codegen.wrapper": _write_markers,
    "torch._inductor.output_code": _follow_graphs,
}

"""What a run under a plan needs of torch.compile's private parts."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import nn

from memplan._base.patching import Function, after_import, intercept, wrap
from memplan._base.sources import PACKAGE_FOLDER

# The custom Function that runs a compiled graph and its backward pass.
COMPILED_GRAPH = "torch._functorch._aot_autograd.runtime_wrappers.CompiledFunction"
# Layers that differ in a number, such as their index, each need a graph. This is torch's limit for one function.
_MOST_GRAPHS = 256

_Compilable = TypeVar("_Compilable", bound=Function)
_compilable: set[CodeType] = set()


def compilable(function: _Compilable) -> _Compilable:
    """Marks one of memplan's functions as meant for torch.compile."""
    _compilable.add(function.__code__)
    return function


def _skip_own_frames(convert: Any) -> None:
    @wrap(convert.CatchErrorsWrapper, "__call__")
    def _(compile_frame: Function, wrapper: Any, frame: Any, *args: Any) -> Any:
        if frame.f_code.co_filename.startswith(PACKAGE_FOLDER) and frame.f_code not in _compilable:
            return convert.ConvertFrameReturn()
        return compile_frame(wrapper, frame, *args)


@functools.cache
def skip_own_frames() -> None:
    """Dynamo tries to compile every function that compiled code calls, which would include memplan's."""
    after_import("torch._dynamo.convert_frame", _skip_own_frames)


def allow_dynamo_through() -> None:
    """Where compiled code calls a module through `super()`, Dynamo is to see torch's own call and not memplan's."""
    call: Any = nn.Module.__call__
    if hasattr(call, "_memplan_chain"):
        call._torchdynamo_inline = call.__wrapped__


def around_compilations(interceptor: Function) -> None:
    """For the rest of the process. It covers the tracing of a frame and the compiling of its forward graph."""
    after_import("torch._dynamo.convert_frame", lambda convert: intercept(convert, "_compile", interceptor))


def trace_as_plain(kind: type[torch.Tensor], is_allowed: Callable[[], bool]) -> None:
    """Has Dynamo take a tensor subclass for an ordinary tensor, which suits a backend that runs its ops eagerly."""

    def install(builder: Any) -> None:
        @wrap(builder.VariableBuilder, "_wrap")
        def _(wrap_value: Function, self: Any, value: object) -> Any:
            return self.wrap_tensor(value) if isinstance(value, kind) and is_allowed() else wrap_value(self, value)

        @wrap(builder, "infer_subclass_type")
        def _(infer: Function, value: object) -> Any:
            return None if isinstance(value, kind) and is_allowed() else infer(value)

    after_import("torch._dynamo.variables.builder", install)


def leave_generators_to_python(is_wanted: Callable[[], bool]) -> None:
    """Dynamo would put the state of a `random.Random` in the graph, and so repeat the first call's draws."""

    def install(builder: Any) -> None:
        @wrap(builder.RandomVariable, "is_supported_random_obj")
        def _(is_supported: Function, value: object) -> Any:
            return not is_wanted() and is_supported(value)

    after_import("torch._dynamo.variables.builder", install)


def settings_for_layers() -> contextlib.AbstractContextManager[Any]:
    config: Any = torch._dynamo.config
    return config.patch(  # type: ignore[no-any-return]
        recompile_limit=_MOST_GRAPHS,
        # By default, Dynamo may draw NumPy's random numbers from torch's generator.
        use_numpy_random_stream=True,
        # This shortcut skips a module's guards while its attributes stay the same, even if its class is replaced.
        use_recursive_dict_tags_for_guards=False,
    )


def gradients_laid_out_as_results() -> contextlib.AbstractContextManager[Any]:
    """Without this, a function that is compiled meanwhile copies each gradient that does not arrive contiguous."""
    config: Any = importlib.import_module("torch._functorch.config")
    return config.patch(guess_tangent_strides_as_outputs=True)  # type: ignore[no-any-return]


def run_eagerly_while(is_eager: Callable[[], bool]) -> None:
    """For the rest of the process, asks at each call of a compiled function whether to run the original instead."""

    # torch.compiler.set_stance acts at the same point, but tells nobody, and the script can set it back.
    def choose(original: Function, callback: object) -> object:
        chosen = original(callback)
        return None if chosen is not None and is_eager() else chosen

    after_import("torch._dynamo.eval_frame", lambda dynamo: intercept(dynamo, "_callback_from_stance", choose))

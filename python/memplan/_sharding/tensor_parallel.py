"""Which linear layers tensor parallelism splits, from the model's own `tp_plan`."""

from __future__ import annotations

import collections
import fnmatch
import math
from collections.abc import Mapping
from typing import Any, cast

from torch import nn

from memplan._formats.layouts import COLUMNS, ROWS, SUMMED, Divisor, Style


def _is_plain_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward


def read_styles(model: nn.Module, layers: list[str], given: Mapping[str, str] | None) -> dict[str, Style]:
    """The style of each module to split, by path. A layer's child, such as its MLP, is split whole or not at all."""
    patterns = (getattr(model, "tp_plan", None) if given is None else given) or {}
    modules = dict(model.named_modules())
    styles: dict[str, str] = {}
    for layer in layers:
        named = [*dict(modules[layer].named_modules(prefix=layer)), *dict(modules[layer].named_parameters(layer))]
        groups: dict[str, dict[str, str]] = collections.defaultdict(dict)
        for pattern, style in patterns.items():
            for path in fnmatch.filter(named, pattern):
                child, dot, _ = path.removeprefix(layer + ".").partition(".")
                groups[child if dot else ""][path] = style
        for group in groups.values():
            if all(
                path in modules and (style == SUMMED or (style in COLUMNS + ROWS and _is_plain_linear(modules[path])))
                for path, style in group.items()
            ):
                styles |= group
    return cast(dict[str, Style], styles)


def divisors_needed(model: nn.Module, styles: Mapping[str, str]) -> list[Divisor]:
    config: Any = getattr(model, "config", None)
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    counts = {"attention heads": "num_attention_heads", "key-value heads": "num_key_value_heads"}
    found = [Divisor(what, count) for what, key in counts.items() if isinstance(count := getattr(text, key, None), int)]
    linears: list[tuple[Any, str]] = [(model.get_submodule(path), style) for path, style in styles.items()]
    widths = [each.weight.shape[style in ROWS] for each, style in linears if style != SUMMED]
    return [*found, Divisor("features that its split layers have in common", math.gcd(*widths))]


def split(model: nn.Module, styles: Mapping[str, str], mesh: Any) -> None:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    makers = {
        "colwise": ColwiseParallel,
        "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
        "rowwise": RowwiseParallel,
        "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
    }
    for path, style in styles.items():
        module = model.get_submodule(path)
        # Modules of other pipeline stages have no weights to split. No rank has to send its weights to the others
        # (src_data_rank=None), because all start with the same ones.
        if style != SUMMED and module.weight is not None:
            parallelize_module(module, mesh, makers[style](), src_data_rank=None)  # type: ignore[operator]

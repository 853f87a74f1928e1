"""Images for a vision-language config's batch, and the tokens that stand for them in each row."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from memplan._base.errors import BadInput, MemplanError, Unsupported
from memplan._native import _tracer

# For a model that takes any size: the side of an image, in patches.
_PATCHES = 32


class Images:
    def __init__(self, model: Any, count: int, length: int) -> None:
        """Each row of `length` tokens gets `count` images."""
        self._model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._count, self._takes = count, inspect.signature(self._model.forward).parameters
        config, kind = self._model.config, type(self._model).__name__
        self._vision: Any = getattr(config, "vision_config", None)
        self._token: Any = getattr(config, "image_token_id", None)
        if self._vision is None or self._token is None or not hasattr(self._model, "get_image_features"):
            raise BadInput(f"{kind} takes no images among its tokens: leave out --images")
        try:
            self._places = count * self._tokens_of_an_image()
        except MemplanError:
            raise
        except Exception as error:
            raise Unsupported(
                f"{kind} needs its own processor for images ({error}): write a training script, and use `memplan trace`"
            ) from None
        if self._places + count >= length:
            raise BadInput(f"a row's images take {self._places} tokens, so --seq must be longer")
        _tracer.assume(f"Images of {self._side} x {self._side} pixels take {self._places} of each row's tokens.")

    @property
    def _side(self) -> int:
        is_fixed = "image_grid_thw" not in self._takes
        return int(self._vision.image_size if is_fixed else _PATCHES * self._vision.patch_size)

    def _pixels(self, rows: int, count: int) -> dict[str, torch.Tensor]:
        vision, side, images = self._vision, self._side, rows * count
        if "image_grid_thw" in self._takes:
            shape = [images * _PATCHES**2, 3 * vision.temporal_patch_size * vision.patch_size**2]
            more = {"image_grid_thw": torch.tensor([[1, _PATCHES, _PATCHES]] * images).cuda()}
        else:
            shape = [*([rows, count] if "pixel_attention_mask" in self._takes else [images]), 3, side, side]
            sizes = [[side, side]] * images
            more = {"image_sizes": torch.tensor(sizes).cuda()} if vision.model_type == "pixtral" else {}
        return {"pixel_values": torch.randn(shape, device="cuda", dtype=self._model.dtype), **more}

    def _tokens_of_an_image(self) -> int:
        with torch.no_grad():
            features = self._model.get_image_features(**self._pixels(1, 1), return_dict=True).pooler_output
        return sum(part.numel() // part.shape[-1] for part in features)

    def add_to(self, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        """Writes the images' places into `tokens`, and returns the model's other arguments."""
        tokens.masked_fill_(tokens == self._token, 0)
        # A token of text follows each image.
        tokens[:, : self._places + self._count].unflatten(1, (self._count, -1))[..., :-1] = self._token
        kinds = {name: (tokens == self._token).long() for name in ("token_type_ids", "mm_token_type_ids")}
        return self._pixels(len(tokens), self._count) | {name: kinds[name] for name in kinds if name in self._takes}

"""The slow imports that fresh processes share. None may start CUDA, which a forked process could then not use."""

import importlib
import sys

importlib.import_module("torch._dynamo")
# transformers imports torchao if it finds it, and that starts CUDA.
sys.modules["torchao"] = None  # type: ignore[assignment]
importlib.import_module("transformers.models.llama.modeling_llama")
del sys.modules["torchao"]

"""Where a model is served, and so where it is timed."""

from typing import TYPE_CHECKING

from ..registry import Registry

if TYPE_CHECKING:
    from .backend import Backend

BACKENDS: "Registry[type[Backend]]" = Registry(
    "backends",
    __name__,
    {
        "torch": "torch.eager:Eager",
        "pt2": "torch.pt2:Exported",
        "onnx": "onnxruntime.cpu:OnnxRuntime",
        "onnx-cuda": "onnxruntime.cuda:OnnxRuntimeCuda",
        "llama.cpp": "llamacpp.backend:LlamaCpp",
    },
)
DEPLOYED = "onnx"  # The one that int8 and an export go to, unless another is named.
LANGUAGE_DEPLOYED = "llama.cpp"  # The same for a language model.

"""llama.cpp on the CPU. Its files can be large, so they stay on disk."""

import os
import tempfile
from typing import Any

import torch
from torch import nn

from ...errors import InputError, import_extra
from ...forward.inputs import Inputs
from ...language.notes import is_causal
from ..backend import Backend
from .programs import QUANTISER, SERVER, Scratch, failure, find, started


class LlamaCpp(Backend):
    title, suffix, quantises = "llama.cpp", "gguf", True

    def check(self) -> None:
        for module in ("gguf", "httpx"):
            import_extra(module, "gguf")
        for program in (SERVER, QUANTISER):
            find(program)

    def export(
        self, model: nn.Module, inputs: Inputs, metadata: dict[str, str], fold: bool = True
    ) -> Scratch:
        from .gguf_file import write_gguf

        if not is_causal(model):
            raise InputError("llama.cpp and its GGUF files are for causal language models.")
        write_gguf(model, (file := Scratch("model.gguf")).path)
        return file

    def open(self, content: os.PathLike[str], threads: int | None) -> Any:
        from .server import InLlamaCpp

        return InLlamaCpp(content, threads or torch.get_num_threads())

    def quantised(self, content: os.PathLike[str], kind: str) -> Scratch:
        smaller = Scratch("model.gguf")
        with tempfile.TemporaryFile() as log:
            if started(QUANTISER, [content, smaller, kind, torch.get_num_threads()], log).wait():
                raise failure(QUANTISER, log)
        return smaller

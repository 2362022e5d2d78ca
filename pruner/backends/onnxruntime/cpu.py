"""ONNX files, run by ONNX Runtime on the CPU."""

from collections.abc import Sequence

import torch
from torch import nn

from ...errors import import_extra
from ...forward.inputs import Inputs, named
from ...forward.padding import Padded
from ...structure.layers import Layer
from ..backend import Backend, Quantiser, Runner
from ..torch.pt2 import exporting, traced
from .session import OPSET, runner_of, session_of


class OnnxRuntime(Backend):
    title, suffix, quantises = "ONNX Runtime", "onnx", True

    def check(self) -> None:
        for module in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(module, "onnx")

    def export(self, model: nn.Module, inputs: Inputs, metadata: dict[str, str], fold: bool = True) -> bytes:
        self.check()
        with exporting("onnx"):
            from .attention import lean_attention

            captured, only = traced(model, inputs), metadata.get("output") == '"embedding"'
            names = captured.call_spec.out_spec.context or ["embeddings" if only else "logits"]
            program = torch.onnx.export(
                captured,
                input_names=list(named(inputs)),
                output_names=names,
                opset_version=OPSET,
                dynamo=True,
                optimize=fold,
                custom_translation_table=lean_attention(captured),
                verbose=False,
            )
            assert program is not None
            proto = program.model_proto
            for value in (*proto.graph.input, *proto.graph.output):
                batch, *others = value.type.tensor_type.shape.dim
                batch.dim_param = "batch"
                if isinstance(inputs, Padded) and others and others[0].dim_param:
                    others[0].dim_param = "length"
            for key, text in metadata.items():
                proto.metadata_props.add(key=key, value=text)
            return proto.SerializeToString()

    @exporting("onnx")
    def open(self, content: bytes, threads: int | None) -> Runner:
        return runner_of(session_of(content, threads))

    def time_layers(
        self, layers: Sequence[Layer], batch: int, threads: int | None, device: torch.device, int8: bool
    ) -> list[float]:
        from .layer_times import time_layers

        return time_layers(layers, batch, threads, int8)

    def quantiser(self, content: bytes) -> Quantiser:
        from .int8 import OnnxQuantiser

        return OnnxQuantiser(content)

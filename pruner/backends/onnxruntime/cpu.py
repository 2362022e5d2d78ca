"""ONNX files, run by ONNX Runtime on the CPU."""

import ast
from collections.abc import Sequence
from typing import Any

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
            program = torch.onnx.export(
                captured,
                input_names=list(named(inputs)),
                output_names=captured.call_spec.out_spec.context or ["embeddings" if only else "logits"],
                opset_version=OPSET,
                dynamo=True,
                optimize=fold,
                custom_translation_table=lean_attention(captured),
                verbose=False,
            )
            assert program is not None
            _tidy(program.model)
            program.model.metadata_props.update(metadata)
            proto = program.model_proto
            for value in (*proto.graph.input, *proto.graph.output):
                batch, *others = value.type.tensor_type.shape.dim
                batch.dim_param = "batch"
                if isinstance(inputs, Padded) and others and others[0].dim_param:
                    others[0].dim_param = "length"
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


def _tidy(model: Any) -> None:
    """Name each node by its module, and drop the exporter's notes, which may hold this machine's paths."""
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    outputs = {each.name for each in model.graph.outputs}
    for node in model.graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        node.name = ":".join([*scopes[-2:-1], node.name])
        for value in node.outputs:  # An output may have an operator's name, such as "mean".
            if value.name in outputs and not value.is_graph_output():
                value.name += ":inner"
    ClearMetadataAndDocStringPass()(model)

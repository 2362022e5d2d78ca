"""Our int8 file of DistilBERT against ONNX Runtime's dynamic quantiser, on SST-2 and one thread.

That quantiser finds one range for a whole tensor, so a text's answer depends on the rest of its batch.
"""

import argparse
import csv
import tempfile
from functools import partial
from pathlib import Path

import onnx
import torch
from results import record
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from infoprune.backends import BACKENDS
from infoprune.backends.backend import Runner
from infoprune.backends.timing import in_turns
from infoprune.forward.inputs import chunks, rows
from infoprune.forward.padding import Padded

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH = 32


def per_tensor(content: bytes) -> bytes:
    """Quantise with ONNX Runtime, and with all else as in our file: 7 bits, a float head, no fused norms."""
    from onnxruntime.quantization import quantize_dynamic  # Only once its telemetry is off.

    model = onnx.load_from_string(content)
    nodes, constants = model.graph.node, {each.name for each in model.graph.initializer}
    normed = {node.input[0] for node in nodes if node.op_type == "LayerNormalization"}
    for node in nodes:
        if node.op_type == "Add" and node.output[0] in normed and constants.isdisjoint(node.input):
            node.op_type = "Sum"
    del model.graph.value_info[:]
    head = [f"{nodes[-1].name}_MatMul"]  # As the quantiser renames a Gemm.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantize_dynamic(model, path, ["MatMul"], per_channel=True, reduce_range=True, nodes_to_exclude=head)
        return path.read_bytes()


def probabilities(runner: Runner, batches: list[Padded]) -> torch.Tensor:
    return torch.cat([runner(each) for each in batches]).softmax(1)


def main(data: Path) -> None:
    with (data / "test.tsv").open(encoding="utf-8", newline="") as file:
        table = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    labels, sentences = torch.tensor([int(row["label"]) for row in table]), [row["sentence"] for row in table]
    tokenizer, backend = AutoTokenizer.from_pretrained(MODEL), BACKENDS["onnx"]()
    texts = Padded(tokenizer(sentences, padding=True, return_tensors="pt", return_token_type_ids=False))
    exact = backend.export(AutoModelForSequenceClassification.from_pretrained(MODEL), rows(texts, 0, 1), {})
    quantiser = backend.quantiser(exact)
    ranges = quantiser.calibrate([], lambda each: each[None])[0]  # Products need no samples.
    ours = quantiser.quantised(ranges)
    files = {"ONNX Runtime's, per tensor": per_tensor(exact), "infoprune's, per token": ours}
    runners = [backend.open(content, 1) for content in (exact, *files.values())]
    ms = {
        size: in_turns(
            [partial(probabilities, each, chunks(rows(texts, 0, BATCH), size)) for each in runners], 10
        ).ms
        for size in (1, BATCH)
    }
    for number, name in enumerate(files, 1):
        alone, together = (probabilities(runners[number], chunks(texts, size)) for size in (1, BATCH))
        row = {
            "int8 file": name,
            **{f"Batch {size} speed-up": times[0] / times[number] for size, times in ms.items()},
            "Test top-1": 100 * float((alone.argmax(1) == labels).float().mean()),
            "Largest change of probability with the batch": f"{float((alone - together).abs().max()):.2g}",
            "Labels that flip": f"{int((alone.argmax(1) != together.argmax(1)).sum())} of {len(labels):,}",
        }
        record("int8_texts", row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="SST-2: a folder with test.tsv")
    main(parser.parse_args().data)

import numpy as np
import pytest
import torch
from torch import nn

from infoprune.forward.padding import Padded
from infoprune.moves.moments import gather
from infoprune.search import ESTIMATORS
from infoprune.search.options import moves_on, open_effects
from infoprune.search.trials import Trials

LABELS = torch.arange(30) % 2


def trials_of(model, inputs, example, shrink):
    moves = moves_on(model.eval(), example, shrink)
    options = list({each.place: each for each in open_effects(moves, ())}.values())
    probes = [probe for (move, name), _ in options for probe in moves[move].probes(name)]
    for move in moves.values():
        move.moments = gather(model, probes, [inputs])
    return Trials(moves, (inputs, LABELS), ESTIMATORS["shannon"], 2), options


def test_a_transformers_trials_skip_its_first_blocks_and_give_the_same():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128, "num_hidden_layers": 3}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=50, initializer_range=0.2, **sizes)
    )
    mask = (torch.arange(9) < torch.randint(3, 10, (30, 1))).long()
    inputs = Padded(input_ids=torch.randint(50, (30, 9)), attention_mask=mask)
    example = Padded(input_ids=inputs["input_ids"][:1], attention_mask=torch.ones_like(mask[:1]))
    trials, options = trials_of(model, inputs, example, ["depth", "width", "rank"])
    calls = []
    model.bert.encoder.layer[0].output.register_forward_hook(lambda *_: calls.append(1))
    cached, few = [trials(each) for each in options], len(calls)
    trials.cache = None
    np.testing.assert_array_equal(cached, [trials(each) for each in options])
    assert few < (len(calls) - few) / 2


class Noting(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))

    def forward(self, x, notes):
        notes.append(x.tanh())
        return x + self.branch(x * notes[-2])


class ReadsNotes(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Noting() for _ in range(3)), nn.Linear(8, 2)

    def forward(self, x):
        notes = [x if x.isfinite().all() else -x]
        for block in self.blocks:
            x = block(x, notes)
        return self.head(x)


def test_blocks_that_do_more_than_give_an_output_always_run():
    inputs = torch.randn(30, 8)
    trials, _ = trials_of(ReadsNotes(), inputs, inputs[:1], ["depth"])
    assert (len(trials.segments), trials.cache) == (1, None)

import encoders
import numpy as np
import torch

from infoprune.stages.data.splits import NO_TOKEN, Tagged
from infoprune.stages.data.texts.swaps import Swaps
from infoprune.stages.data.texts.tokens import Tokens, signature_of

TEXTS = [("the card",), *[("the the the",)] * 99]


def swapped(rows, epoch):
    tokenizer, rows = encoders.tokenizer(), np.array(rows)
    tokens = Tokens(TEXTS, tokenizer, signature_of(tokenizer, None))
    words = [np.arange(len(TEXTS[row][0].split())) for row in rows]
    labels = np.fromiter((Tagged(each, each + 1) for each in words), object)
    return tokens.padded(rows), *Swaps(tokens)(tokens.padded(rows), labels, rows, (0, epoch))


def test_rare_tokens_are_swapped_for_ordinary_ones_and_lose_their_tags():
    draws = [swapped([0, 1], epoch) for epoch in range(200)]
    lost = np.mean([labels[0].starts == NO_TOKEN for *_, labels in draws], 0)
    np.testing.assert_allclose(lost, [3 / 301, 3 / 4], atol=0.07)
    for before, after, labels in draws:
        changed = before["input_ids"] != after["input_ids"]
        assert not changed[before["input_ids"] < len(encoders.SPECIAL)].any()
        assert (after["input_ids"][changed] >= len(encoders.SPECIAL)).all()
        assert not changed[0, labels[0].starts[labels[0].starts != NO_TOKEN]].any()
    assert len({int(after["input_ids"][0, 2]) for _, after, _ in draws}) == len(encoders.WORDS) - 4


def test_a_text_is_swapped_alike_on_any_worker():
    for epoch in range(5):
        assert torch.equal(
            swapped([0], epoch)[1]["input_ids"][0], swapped([1, 0], epoch)[1]["input_ids"][1, :4]
        )

"""What a runtime does with a causal model, and PyTorch's way to do it. All ids are the model's own."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..forward.kernels import FastLinear
from .building import renumbered
from .head import Head, states_of
from .vocabulary import tokenizer_of


class Request(NamedTuple):
    """The seconds that a language model took, by its runtime's own clock."""

    prompt: float
    generation: float


class Generator(Protocol):
    @property
    def head(self) -> Head: ...

    def states(self, ids: Tensor, mask: Tensor) -> Tensor:
        """What the head reads, for a batch that is padded on the right."""

    def generate(self, prompt: Sequence[int], most: int, ends: list[int]) -> list[int]:
        """The likeliest token each time, up to one of `ends`, which is left out."""

    def timed(self, prompt: Sequence[int], count: int) -> Request:
        """Read a prompt, and write exactly so many tokens."""


class InTorch:
    def __init__(self, model: Any) -> None:
        self.model, self.head = model, Head.of(model)

    @torch.no_grad()
    def states(self, ids: Tensor, mask: Tensor) -> Tensor:
        with FastLinear():
            return states_of(self.model, ids)

    def generate(self, prompt: Sequence[int], most: int, ends: list[int]) -> list[int]:
        return [each for each in written(self.model, [prompt], most, ends)[0] if each not in ends]

    def timed(self, prompt: Sequence[int], count: int) -> Request:
        written(self.model, [prompt], count, [], streamer=(watch := _Watch()))
        return Request(watch.times[1] - watch.times[0], watch.times[-1] - watch.times[1])


class _Watch:
    """A streamer gets the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def end_tokens(model: Any) -> list[int]:
    stated = renumbered(model, model.generation_config.eos_token_id)
    found = [*(stated if isinstance(stated, list) else [stated]), tokenizer_of(model).eos_token_id]
    return [each for each in dict.fromkeys(found) if each is not None]


@torch.no_grad()
def written(
    model: Any,
    prompts: Sequence[Sequence[int]],
    most: int,
    ends: list[int],
    samples: bool = False,
    **more: Any,
) -> list[list[int]]:
    """Continue each prompt, up to and with one of `ends`: greedily, or from the model's own distribution."""
    from transformers import GenerationConfig, LogitsProcessorList

    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(each)) + [*each] for each in prompts], device=model.device)
    mask = torch.tensor([[0] * (longest - len(each)) + [1] * len(each) for each in prompts]).to(ids)
    plain = GenerationConfig(
        max_new_tokens=most,
        eos_token_id=ends or None,
        pad_token_id=0,
        use_cache=True,
    )
    more |= {"logits_processor": LogitsProcessorList([_drawn])} if samples else {}
    # The model's own settings, such as a penalty on repeats, would fill in what these leave open.
    stated, model.generation_config = model.generation_config, plain
    try:
        rows = model.generate(input_ids=ids, attention_mask=mask, **more)[:, longest:].tolist()
    finally:
        model.generation_config = stated
    return [row[: next((n + 1 for n, each in enumerate(row) if each in ends), None)] for row in rows]


def _drawn(_ids: Tensor, logits: Tensor) -> Tensor:
    """Scores whose highest is a draw. `multinomial` takes a random number for every token, which is slow."""
    sums = logits.float().softmax(1).cpu().cumsum(1)
    drawn = torch.searchsorted(sums, torch.rand(len(sums), 1) * sums[:, -1:]).to(logits.device)
    return torch.zeros_like(logits).scatter_(1, drawn, 1)

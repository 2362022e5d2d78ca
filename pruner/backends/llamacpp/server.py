"""A GGUF file in `llama-server`, which listens only on a socket in a private folder."""

import os
import subprocess
import tempfile
import time
import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import httpx
import torch
from torch import Tensor

from ...errors import RunError, first_line
from ...language.head import Head
from ...language.running import Request
from .gguf_file import output_weight
from .programs import SERVER, Scratch, failure, started

_LEAST_CONTEXT = 256


class Server:
    def __init__(self, file: os.PathLike[str], threads: int, context: int, gives_states: bool) -> None:
        self.context, self.gives_states = context, gives_states
        self.socket, self.log = Scratch("server.sock"), tempfile.TemporaryFile()  # noqa: SIM115
        arguments = ["--model", file, "--host", self.socket, "--threads", threads, "--ctx-size", context]
        arguments += ["--parallel", 1, "--gpu-layers", 0, "--poll", 0, "--cache-ram", 0, "--fit", "off"]
        arguments += ["--offline", "--no-webui", "--no-warmup", "--no-jinja", "--chat-template", "chatml"]
        if gives_states:
            arguments += [
                "--embeddings",
                "--pooling",
                "none",
                "--batch-size",
                context,
                "--ubatch-size",
                context,
            ]
        self.process = started(SERVER, arguments, self.log)
        transport = httpx.HTTPTransport(uds=os.fspath(self.socket))
        self.client = httpx.Client(
            transport=transport, base_url="http://server", timeout=None, trust_env=False
        )
        weakref.finalize(self, _stop, self.process, self.client, self.log)
        while not self._is_ready():
            if self.process.poll() is not None:
                raise failure(SERVER, self.log)
            time.sleep(0.02)
        self.letter = self.ask("/tokenize", content="a")["tokens"][-1]

    def ask(self, path: str, **question: Any) -> Any:
        try:
            answer = self.client.post(path, json=question)
        except httpx.TransportError as error:
            raise RunError(f"{failure(SERVER, self.log)} ({first_line(error)})") from error
        if answer.is_error:
            raise RunError(f"{SERVER} refused a request: {answer.text[:300]}")
        return answer.json()

    def _is_ready(self) -> bool:
        try:
            return self.client.get("/health").is_success
        except httpx.TransportError:
            return False


def _stop(process: subprocess.Popen[bytes], *others: Any) -> None:
    process.kill()
    process.wait()
    for each in others:
        each.close()


class InLlamaCpp:
    """A `Generator`. Its server is started on first use, and again where a text needs more room."""

    def __init__(self, file: os.PathLike[str], threads: int) -> None:
        self.file, self.threads = file, threads
        self.server: Server | None = None

    @cached_property
    def head(self) -> Head:
        """The server gives logits only for a text's last token, so the file's own head is applied here."""
        return Head(torch.from_numpy(output_weight(self.file)))

    def states(self, ids: Tensor, mask: Tensor) -> Tensor:
        texts = [row[real != 0].tolist() for row, real in zip(ids, mask, strict=True)]
        answers = self._server(ids.shape[1], gives_states=True).ask("/embeddings", content=texts)
        answers.sort(key=lambda each: each["index"])
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(each["embedding"]) for each in answers], True)

    def generate(self, prompt: Sequence[int], most: int, ends: list[int]) -> list[int]:
        tokens: list[int] = []
        self._server(len(prompt) + most)
        while len(tokens) < most:
            (token,) = self.likeliest([*prompt, *tokens], 1, cached=bool(tokens))
            if token in ends:
                break
            tokens.append(token)
        return tokens

    def timed(self, prompt: Sequence[int], count: int) -> Request:
        timings = self._completion(prompt, count, cache_prompt=False)["timings"]
        return Request(timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000)

    def tokens(self, text: str) -> list[int]:
        return self._server(0).ask("/tokenize", content=text, add_special=True)["tokens"]

    def likeliest(self, prompt: Sequence[int], count: int, cached: bool = False) -> dict[int, float]:
        """The next tokens, each with its log-probability."""
        (first,) = self._completion(prompt, 1, n_probs=count, cache_prompt=cached)["completion_probabilities"]
        return {each["id"]: each["logprob"] for each in first["top_logprobs"]}

    def _completion(self, prompt: Sequence[int], count: int, **options: Any) -> Any:
        """It is made to write a plain letter each time, since the server fails on text that is no UTF-8."""
        server = self._server(len(prompt) + count)
        forced = {"temperature": 0, "samplers": ["top_k"], "top_k": 1, "logit_bias": [[server.letter, 1e4]]}
        return server.ask("/completion", prompt=list(prompt), n_predict=count, **forced, **options)

    def _server(self, tokens: int, gives_states: bool = False) -> Server:
        if not self.server or self.server.gives_states != gives_states or self.server.context <= tokens + 1:
            self.server = None
            context = _LEAST_CONTEXT * (1 + (tokens + 1) // _LEAST_CONTEXT)
            self.server = Server(self.file, self.threads, context, gives_states)
        return self.server

"""Checks an answer, token by token, against transformers with PEFT in float32."""

import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from loramux.engine.worker.sampler import noise_keys
from loramux_kernels.reference.sampling import sample
from tests.soak.adapters import make_files, write_files
from tests.zoo import load_base

TOLERANCE = 1e-3
"""On a logprob, and on the logit by which a token may miss the win in a near tie."""


@dataclass(frozen=True)
class Answer:
    adapter_number: int | None
    prompt: list[int]
    temperature: float
    seed: int
    token_ids: list[int]
    logprobs: list[float]
    """Empty if none were asked for."""


class Reference:
    def __init__(self, base):
        self._base = load_base(base).eval()

    def check(self, answer):
        """Return what is wrong with `answer`, if anything, and its largest error in a logprob."""
        token_ids, rows = torch.tensor(answer.token_ids), torch.arange(len(answer.token_ids))
        logits = self.logits(answer.adapter_number, answer.prompt + answer.token_ids[:-1])
        logits = logits[len(answer.prompt) - 1 :]
        error = 0.0
        if answer.logprobs:
            expected = logits.log_softmax(1)[rows, token_ids]
            error = (expected - torch.tensor(answer.logprobs)).abs().max().item()

        logits[rows, token_ids] += TOLERANCE
        drawn = draw(logits, answer.temperature, answer.seed, len(answer.prompt))
        if wrong := (drawn != token_ids).nonzero().flatten().tolist():
            place = wrong[0]
            return f"token {place} is {answer.token_ids[place]}, not {int(drawn[place])}", error
        return (None if error <= TOLERANCE else f"a logprob is off by {error:.4f}"), error

    @torch.no_grad()
    def logits(self, adapter_number, token_ids):
        """[tokens, vocabulary], from one pass without a cache."""
        from peft import PeftModel

        inputs = {"input_ids": torch.tensor([token_ids]), "use_cache": False}
        if adapter_number is None:
            return self._base(**inputs).logits[0]
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            warnings.filterwarnings("error", message=".*missing adapter keys")
            write_files(make_files(adapter_number), Path(folder))
            model = PeftModel.from_pretrained(self._base, folder, torch_device="cpu")
        try:
            return model(**inputs).logits[0]
        finally:
            model.unload()


def draw(logits, temperature, seed, first_position):
    """A seed has no meaning outside loramux, so the noise is ours. The logits are PEFT's."""
    positions = first_position + np.arange(len(logits))
    keys = noise_keys(np.full(len(logits), seed, np.uint64), positions)
    options = torch.tensor([[temperature, -torch.inf, 0, 1]]).expand(len(logits), -1)
    return sample(logits, options, torch.from_numpy(keys))

"""Checks an answer against transformers with PEFT in float32.

Each `check` returns what is wrong, if anything, and the largest error in a number.
"""

import contextlib
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

from loramux.engine.worker.sampler import noise_keys
from loramux_kernels.reference.sampling import sample
from tests.soak.adapters import NUM_LABELS, make_files, write_files
from tests.zoo import load_base

TOLERANCE = 1e-3
"""On any number of an answer, and on the logit by which a token may miss the win in a near tie."""


@dataclass(frozen=True)
class Answer:
    adapter_number: int | None
    prompt: list[int]
    temperature: float
    seed: int
    token_ids: list[int]
    logprobs: list[float]
    """Empty if none were asked for."""
    language: tuple[str, ...] = ()
    """Every text that its grammar allows. Where two of them part, no token has two letters."""

    @property
    def num_tokens(self):
        return len(self.token_ids)

    def check(self, reference):
        token_ids, rows = torch.tensor(self.token_ids), torch.arange(self.num_tokens)
        with reference.tuned(self.adapter_number) as run:
            logits = run(self.prompt + self.token_ids[:-1]).logits[0, len(self.prompt) - 1 :]
        error = 0.0
        if self.logprobs:
            error = _measure_error(logits.log_softmax(1)[rows, token_ids], self.logprobs)

        if self.language and (fault := self._mask(logits, reference.tokenizer)):
            return fault, error
        logits[rows, token_ids] += TOLERANCE
        drawn = draw(logits, self.temperature, self.seed, len(self.prompt))
        if wrong := (drawn != token_ids).nonzero().flatten().tolist():
            place = wrong[0]
            return f"token {place} is {self.token_ids[place]}, not {int(drawn[place])}", error
        return (None if error <= TOLERANCE else f"a logprob is off by {error:.4f}"), error

    def _mask(self, logits, tokenizer):
        """Without llguidance. A stretch that leaves no choice may be split into any tokens."""
        text = ""
        for row, token_id in zip(logits, self.token_ids, strict=True):
            rests = [each.removeprefix(text) for each in self.language if each.startswith(text)]
            piece, letters = tokenizer.decode([token_id]), {rest[:1] for rest in rests}
            if not any(rest.startswith(piece) for rest in rests):
                return f"the grammar rules out {piece!r} after {text!r}"
            allowed = (
                tokenizer.convert_tokens_to_ids([*letters]) if len(letters) > 1 else [token_id]
            )
            row[~torch.isin(torch.arange(len(row)), torch.tensor(allowed))] = -torch.inf
            text += piece
        return None


@dataclass(frozen=True)
class ChatAnswer:
    adapter_number: int | None
    message: str
    temperature: float
    seed: int
    max_tokens: int
    text: str
    usage: tuple[int, int]
    """Tokens in and out."""

    @property
    def num_tokens(self):
        return self.usage[1]

    def check(self, reference):
        tokenizer, chat = reference.tokenizer, [{"role": "user", "content": self.message}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        with reference.tuned(self.adapter_number) as run:
            expected = [
                (tokenizer.decode(each, skip_special_tokens=True), (len(prompt), len(each)))
                for each in self._continue(run, prompt, [], tokenizer.eos_token_id)
            ]
        given = self.text, self.usage
        return (None if given in expected else f"it is {given!r}, not {expected[0]!r}"), 0.0

    def _continue(self, run, prompt, token_ids, end_id):
        """Yield the right answer, and after a near tie the one that goes the other way."""
        if len(token_ids) == self.max_tokens or token_ids[-1:] == [end_id]:
            yield token_ids
            return
        logits, candidates = run(prompt + token_ids).logits[0, -1:], []
        for _ in range(2):
            drawn = int(draw(logits, self.temperature, self.seed, len(prompt + token_ids)))
            logits[0, drawn] -= TOLERANCE
            candidates.append(drawn)
        for token_id in dict.fromkeys(candidates):
            yield from self._continue(run, prompt, [*token_ids, token_id], end_id)


@dataclass(frozen=True)
class PooledAnswer:
    adapter_number: int | None
    prompt: list[int]
    pooling: str | None
    """None for a classifier's logits."""
    values: list[float]
    num_tokens = 0

    def check(self, reference):
        with reference.tuned(self.adapter_number) as run:
            output = run(self.prompt)
        expected, hidden = output.logits[0], output.hidden_states[-1][0]
        if self.pooling:
            pooled = hidden.mean(0) if self.pooling == "mean" else hidden[-1]
            expected = pooled / pooled.norm()
        error = _measure_error(expected, self.values)
        return (None if error <= TOLERANCE else f"a value is off by {error:.4f}"), error


class Reference:
    def __init__(self, base):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        self._writer = load_base(base).eval()
        self._classifier = transformers.AutoModelForSequenceClassification.from_config(
            transformers.AutoConfig.from_pretrained(base, num_labels=NUM_LABELS)
        ).eval()
        self._classifier.model = self._writer.model

    @contextlib.contextmanager
    def tuned(self, adapter_number):
        """Yield a function that runs token ids through that adapter, without a cache."""
        from peft import PeftModel

        model = self._writer
        if adapter_number is not None:
            with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
                warnings.filterwarnings("error", message=".*missing adapter keys")
                write_files(make_files(adapter_number), Path(folder))
                base = self._classifier if adapter_number < 0 else self._writer
                model = PeftModel.from_pretrained(base, folder, torch_device="cpu")

        @torch.no_grad()
        def run(token_ids):
            inputs = torch.tensor([token_ids])
            return model(input_ids=inputs, use_cache=False, output_hidden_states=True)

        try:
            yield run
        finally:
            if adapter_number is not None:
                model.unload()


def _measure_error(expected, given):
    return (expected - torch.tensor(given)).abs().max().item()


def draw(logits, temperature, seed, first_position):
    """A seed has no meaning outside loramux, so the noise is ours. The logits are PEFT's."""
    positions = first_position + np.arange(len(logits))
    keys = noise_keys(np.full(len(logits), seed, np.uint64), positions)
    options = torch.tensor([[temperature, -torch.inf, 0, 1]]).expand(len(logits), -1)
    return sample(logits, options, torch.from_numpy(keys))

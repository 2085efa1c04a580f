"""Prompts on which PEFT's answer is unambiguous and shows the adapter, and those answers."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tests.zoo.bases import EXPERTS, SPECIAL_TOKENS, VOCAB
from tests.zoo.cases import MARKED
from tests.zoo.records import Continuation, Prompt

NEW_TOKENS = 8
PROMPT_LENGTHS = (5, 19, 37)  # the last two cross the sliding window and a 16-token page
MIN_MARGIN = 0.1  # between the two highest logits, at every generated step
MIN_ROUTER_MARGIN = 1e-3  # between the last expert chosen and the first one left out
MIN_EFFECT = 0.25  # the adapter moves some logprob of the base's continuation by this much
_DRAWS, _PROMPTS_PER_DRAW = 40, 8


@dataclass(frozen=True)
class _Batch:
    token_ids: Tensor
    logprobs: Tensor
    is_clear: Tensor
    """For each row, whether it is free of near ties and of special tokens."""

    def row(self, index: int) -> Continuation:
        return Continuation(self.token_ids[index].tolist(), self.logprobs[index].tolist())


@torch.no_grad()
def draw_prompt(tuned: nn.Module, bare: nn.Module, length: int) -> Prompt:
    for _ in range(_DRAWS):
        prompts = torch.randint(max(MARKED) + 1, VOCAB, (_PROMPTS_PER_DRAW, length))
        prompts[:, length // 2 - 1 : length // 2 + 2] = torch.tensor(MARKED)
        adapted, plain = _continue(tuned, prompts), _continue(bare, prompts)
        usable = adapted.is_clear & plain.is_clear & (adapted.token_ids != plain.token_ids).any(1)
        if tuned.config.get_text_config().vocab_size > VOCAB:
            # An added token must be both produced and read.
            usable &= (adapted.token_ids[:, :-1] >= VOCAB).any(1)
        shifted = _score(tuned, prompts, plain.token_ids)
        usable &= (shifted - plain.logprobs).abs().amax(1) >= MIN_EFFECT
        if usable.any():
            row = int(usable.nonzero()[0])
            alone = _score(tuned, prompts[row, None], adapted.token_ids[row, None])[0]
            assert torch.allclose(alone, adapted.logprobs[row], atol=2e-4), "the cache changes it"
            return Prompt(prompts[row].tolist(), adapted.row(row), plain.row(row))
    raise AssertionError("The adapter is too close to its base, or every prompt has a near tie")


def _score(model: nn.Module, prompts: Tensor, token_ids: Tensor) -> Tensor:
    """The logprobs of `token_ids` after `prompts`, from one pass without a cache."""
    inputs = torch.cat([prompts, token_ids[:, :-1]], dim=1)
    logits = model(input_ids=inputs, use_cache=False).logits[:, -NEW_TOKENS:]
    return logits.log_softmax(-1).gather(2, token_ids[..., None])[..., 0]


def _continue(model: nn.Module, prompts: Tensor) -> _Batch:
    router_margins = []

    def note_routing(router: nn.Module, inputs: tuple[Tensor, ...], outputs: tuple) -> None:
        if hasattr(router, "weight"):
            scores = nn.functional.linear(inputs[0], router.weight, getattr(router, "bias", None))
        else:
            scores = outputs[0].log()  # Gemma's returns probabilities
        top = scores.view(len(prompts), -1, EXPERTS).topk(3).values
        router_margins.append((top[..., 1] - top[..., 2]).amin(1))

    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    hooks = [router.register_forward_hook(note_routing) for router in routers]
    output = model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        eos_token_id=None,
        return_dict_in_generate=True,
        output_logits=True,
    )
    for hook in hooks:
        hook.remove()
    best, second = torch.stack(output.logits, dim=1).log_softmax(-1).topk(2).values.unbind(-1)
    token_ids = output.sequences[:, -NEW_TOKENS:]
    is_clear = (best - second >= MIN_MARGIN).all(1) & (token_ids >= len(SPECIAL_TOKENS)).all(1)
    for margin in router_margins:
        is_clear &= margin >= MIN_ROUTER_MARGIN
    return _Batch(token_ids, best, is_clear)

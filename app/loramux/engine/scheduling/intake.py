"""A request on its way into the engine: refused if it cannot run, and given its defaults."""

import dataclasses
import secrets

from loramux.adapters.tasks import check_task
from loramux.engine.messages import Request
from loramux.engine.scheduling.sequence import check_token_ids
from loramux.errors import RequestError
from loramux.models.description import ModelDescription
from loramux.models.spec import ModelSpec


def check_request(request: Request, spec: ModelSpec, max_model_len: int) -> None:
    num_tokens, max_tokens = len(request.prompt_token_ids), request.params.max_tokens
    if num_tokens == 0:
        raise RequestError("The prompt is empty", "prompt")
    wanted = max(1 if max_tokens is None else max_tokens, request.params.min_tokens)
    if num_tokens + max(wanted, len(request.generated_token_ids)) > max_model_len:
        raise RequestError(
            f"The prompt's {num_tokens} tokens and {wanted} of output exceed the maximum "
            f"context length of {max_model_len} tokens",
            "max_tokens" if num_tokens < max_model_len else "prompt",
        )
    if request.adapter is None:  # an adapter may add tokens, so its turn comes once it is read
        check_task(request.task, "generate")
        check_token_ids(request, spec.vocab_size)
    if request.prompt_embeddings is not None:
        if spec.layer_input_width:
            message = "Each layer of this model looks up the token ids, which embeddings lack"
            raise RequestError(message, "prompt")
        shape = tuple(request.prompt_embeddings.shape)
        if shape != (num_tokens, spec.hidden_size):
            expected = f"[{num_tokens} tokens, {spec.hidden_size}]"
            raise RequestError(f"Prompt embeddings are {list(shape)}, not {expected}", "prompt")
        if request.params.prompt_logprobs is not None:
            raise RequestError("A prompt of embeddings has no logprobs", "prompt_logprobs")


def fill_defaults(request: Request, description: ModelDescription) -> Request:
    """Add the checkpoint's sampling defaults and stop tokens, and a seed if there is none."""
    params = request.params
    filled: dict[str, object] = {
        name: default
        for name, default in description.sampling_defaults.items()
        if getattr(params, name) is None
    }
    if params.seed is None:
        filled["seed"] = secrets.randbits(64)
    if not params.ignore_eos:
        filled["stop_token_ids"] = (*params.stop_token_ids, *description.stop_token_ids)
    return dataclasses.replace(request, params=params.model_copy(update=filled))

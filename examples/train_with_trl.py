"""Train with TRL's `GRPOTrainer`, and sample from a running server.

Start `loramux serve` first, and then:

    pip install peft trl
    python examples/train_with_trl.py

That trainer's own server mode sends merged weights, which loramux does not take. So `roll_out`
uploads the adapter before each batch, and samples from the version that it has just made.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import peft
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from loramux.config import DEFAULT_MODEL

QUESTIONS = ["Why do cats purr?", "How was your day?", "What is rain?", "Who wrote Hamlet?"]


def post(server: httpx.Client, path: str, **request: Any) -> Any:
    reply = server.post(path, **request)
    if reply.is_error:
        raise RuntimeError(f"{path}: {reply.text}")
    return reply.json()


def push(server: httpx.Client, name: str, model: peft.PeftModel) -> str:
    """Upload the adapter as it is now, and return its version."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        files = [("files", (f.name, f.read_bytes())) for f in Path(folder).glob("adapter_*")]
    return post(server, "/v1/adapters", data={"name": name}, files=files)["version"]


def roll_out(server: httpx.Client, prompts: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
    """One answer to each conversation. TRL has already repeated each for its group."""
    version, config = push(server, "policy", trainer.model), trainer.args
    prompt_ids = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True)
    request = {
        "model": f"policy@{version}",
        "prompt": prompt_ids["input_ids"],
        "max_tokens": config.max_completion_length,
        "logprobs": 0,
        "return_token_ids": True,
    }
    # What a request leaves out comes from the model's generation_config.json.
    for name in ("temperature", "top_p", "top_k", "repetition_penalty"):
        request[name] = getattr(config, name)
    choices = post(server, "/v1/completions", json=request)["choices"]
    return {
        "prompt_ids": request["prompt"],
        "completion_ids": [choice["token_ids"] for choice in choices],
        "logprobs": [choice["logprobs"]["token_logprobs"] for choice in choices],
    }


def reward_variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The share of each answer's tokens that are new in it. Put your own reward here."""
    return [len(set(token_ids)) / len(token_ids) for token_ids in completion_ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the server's base model")
    parser.add_argument("--url", default="http://localhost:8000")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()

    config = GRPOConfig(
        "grpo",
        max_steps=arguments.steps,
        max_completion_length=24,
        learning_rate=1e-4,
        logging_steps=1,
        bf16=False,  # which only GPUs take
    )
    prompts = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with httpx.Client(base_url=arguments.url, timeout=600) as server:
        GRPOTrainer(
            arguments.model,
            reward_variety,
            config,
            Dataset.from_dict({"prompt": prompts}),
            peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
            rollout_func=partial(roll_out, server),
        ).train()


if __name__ == "__main__":
    main()

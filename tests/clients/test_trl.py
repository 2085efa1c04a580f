"""TRL's trainers train a tiny base against the server, twice over.

The policy is recorded after each step. PEFT then scores every sample under every one of those
policies, which shows which of them the server sampled it from.
"""

import itertools
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.api.checks import LOGPROB_TOLERANCE
from tests.api.server import Server
from tests.zoo import cached_zoo

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TEMPERATURE = 0.7  # at which only `processed_logprobs` are the trainer's
CONFIG = {
    "learning_rate": 0.01,  # enough to tell each step's policy from the last
    "lr_scheduler_type": "constant",
    "temperature": TEMPERATURE,
    "num_generations": 4,
    "max_completion_length": 8,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
}


@pytest.fixture(scope="module")
def base():
    return str(cached_zoo().base("llama"))


def lora():
    return peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")


def reward_high_ids(completion_ids, **_):
    return [sum(token_ids) / 1000 for token_ids in completion_ids]


def train(trainer_class, base, config, **options):
    """Return the policy's weights as they were at the start and after each step."""
    from datasets import Dataset
    from transformers import TrainerCallback

    policies = []

    class RecordPolicy(TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            weights = peft.get_peft_model_state_dict(model)
            policies.append({key: weight.clone() for key, weight in weights.items()})

        on_step_end = on_train_begin

    prompts = [[{"role": "user", "content": f"Count to {number}"}] for number in range(64)]
    options |= {"train_dataset": Dataset.from_dict({"prompt": prompts}), "peft_config": lora()}
    trainer_class(base, reward_high_ids, config, callbacks=[RecordPolicy()], **options).train()
    assert len(policies) == config.max_steps + 1
    return policies


@torch.no_grad()
def find_steps(base, policies, samples):
    """For each sample, the step after which the policy gave it the logprobs that came with it."""
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora()).eval()
    errors = torch.empty(len(samples), len(policies))
    for step, weights in enumerate(policies):
        peft.set_peft_model_state_dict(model, weights)
        for index, (token_ids, served) in enumerate(samples):
            logits = model(torch.tensor([token_ids[:-1]])).logits[0, -len(served) :] / TEMPERATURE
            expected = logits.log_softmax(1)[range(len(served)), token_ids[-len(served) :]]
            errors[index, step] = (expected - torch.tensor(served)).abs().max()
    matches = errors < LOGPROB_TOLERANCE
    assert matches.sum(1).tolist() == [1] * len(samples), errors
    return errors.argmin(1).tolist()


def attend_on_cpu(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """FlashAttention's causal varlen function, on [tokens, heads, head_dim]."""
    outputs = []
    for rows, columns in zip(*map(itertools.pairwise, (cu_seqlens_q, cu_seqlens_k)), strict=True):
        parts = query[slice(*rows)], key[slice(*columns)], value[slice(*columns)]
        num_queries, num_keys = len(parts[0]), len(parts[1])
        mask = torch.ones(num_queries, num_keys, dtype=torch.bool).tril(num_keys - num_queries)
        output = torch.nn.functional.scaled_dot_product_attention(
            *(part.transpose(0, 1) for part in parts), mask, scale=softmax_scale, enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def test_the_async_trainer_samples_from_each_steps_adapter(base, tmp_path, monkeypatch):
    from trl import AsyncGRPOConfig, AsyncGRPOTrainer
    from trl.trainer import async_grpo_trainer

    # The two things that it needs a GPU for.
    monkeypatch.setattr(async_grpo_trainer, "get_peak_flops_per_device", lambda *_: None)
    kernel = SimpleNamespace(flash_attn_varlen_func=attend_on_cpu)
    monkeypatch.setattr(async_grpo_trainer, "_flash_attn", lambda: kernel)

    samples, read_queue = [], async_grpo_trainer.RolloutQueueDataset.__iter__

    def watch_queue(dataset):
        for sample in read_queue(dataset):
            logprobs = itertools.compress(sample["old_log_probs"], sample["completion_mask"])
            samples.append((list(map(int, sample["input_ids"])), list(map(float, logprobs))))
            yield sample

    monkeypatch.setattr(async_grpo_trainer.RolloutQueueDataset, "__iter__", watch_queue)

    settings = {"logprobs_mode": "processed_logprobs", "replace_on_load": True}
    with Server(base, tmp_path / "state", allowed_sources=[str(tmp_path)], **settings) as server:
        # The second run is longer, so that it samples from the name that the first leaves behind.
        for num_steps in (3, 4):
            samples.clear()
            config = AsyncGRPOConfig(
                tmp_path / f"run{num_steps}",
                max_steps=num_steps,
                seed=num_steps,
                vllm_server_base_url=server.url,
                vllm_server_timeout=60,
                max_staleness=0,
                token_budget=128,
                **CONFIG,
            )
            steps = find_steps(base, train(AsyncGRPOTrainer, base, config), samples)
            assert set(steps) >= set(range(num_steps))
            left = [model.id for model in server.client.models.list()]
            assert left == ["base", f"trl-policy-v{num_steps + 1}"]


def test_the_plain_trainer_samples_from_each_steps_adapter(base, tmp_path):
    from trl import GRPOConfig, GRPOTrainer

    from examples.train_with_trl import roll_out

    samples = []

    def watch_rollouts(server, *arguments):
        batch = roll_out(server.http, *arguments)
        for prompt, answer, logprobs in zip(*batch.values(), strict=True):
            samples.append((prompt + answer, logprobs))
        return batch

    with Server(base, tmp_path / "state", logprobs_mode="processed_logprobs") as server:
        for seed in (1, 2):
            samples.clear()
            config = GRPOConfig(tmp_path / "run", max_steps=3, seed=seed, **CONFIG)
            rollout_func = partial(watch_rollouts, server)
            policies = train(GRPOTrainer, base, config, rollout_func=rollout_func)
            assert find_steps(base, policies, samples) == [0] * 8 + [1] * 8 + [2] * 8

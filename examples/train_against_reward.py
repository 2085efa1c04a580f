"""Train a policy against a reward model, with both as adapters on one running server.

Start `loramux serve` first, and then:

    pip install peft
    python examples/train_against_reward.py

The reward model first learns to prefer the pirate's answers in demo_answers.yaml. Then, in each
step, the server samples a group of answers and scores them, and the policy moves towards the best.
"""

import argparse
import json
import os
from pathlib import Path

# `loramux serve` keeps its Ray on 127.0.0.1, which Ray would otherwise swap for another address.
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

import peft
import ray
import torch
import yaml
from ray import serve
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
)

from loramux.config import DEFAULT_MODEL

GROUP_SIZE, MAX_TOKENS, CLIP = 16, 4, 0.2
NUM_TRAINED_LAYERS = 6  # the last ones, so that a CPU can do the backward pass
# A policy learns only from what it samples, so the base must sometimes answer this as a pirate.
# There is one conversation, so that the steps' rewards can be compared.
CONVERSATION = [
    {"role": "system", "content": "Talk like a pirate."},
    {"role": "user", "content": "Ahoy, matey!"},
]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default=DEFAULT_MODEL, help="the server's base model")
parser.add_argument("--steps", type=int, default=10)
arguments = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
rows = yaml.safe_load(Path(__file__).with_name("demo_answers.yaml").read_bytes())
ray.init(address="auto")
server = serve.get_app_handle("loramux")


def adapt(base: PreTrainedModel, task: str) -> tuple[peft.PeftModel, torch.optim.Optimizer]:
    config = peft.LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["gate_proj", "up_proj", "down_proj"],
        layers_to_transform=list(range(base.config.num_hidden_layers))[-NUM_TRAINED_LAYERS:],
        task_type=task,
    )
    model = peft.get_peft_model(base.float(), config)
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3)


def push(name: str, model: peft.PeftModel) -> None:
    # As plain values, since Ray could not unpickle PEFT's own on a server without PEFT.
    fields = json.loads(json.dumps(model.peft_config["default"].to_dict(), default=sorted))
    server.load_adapter_tensors.remote(name, fields, peft.get_peft_model_state_dict(model)).result()


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


judge, optimizer = adapt(
    AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=1), "SEQ_CLS"
)
texts = [row[style] for style in ("pirate", "poet") for row in rows]
openings = torch.tensor([token_ids[:MAX_TOKENS] for token_ids in tokenizer(texts)["input_ids"]])
for _ in range(4):
    better, worse = judge(input_ids=openings).logits.chunk(2)
    descend(optimizer, -torch.nn.functional.logsigmoid(better - worse).mean())
push("reward", judge)

policy, optimizer = adapt(AutoModelForCausalLM.from_pretrained(arguments.model), "CAUSAL_LM")
sampling = {"max_tokens": MAX_TOKENS, "ignore_eos": True, "logprobs": 0}
# With other values, the ratios below would need `logprobs_mode: processed_logprobs`.
uncut = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
prompt = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
for step in range(arguments.steps):
    push("policy", policy)
    group = server.generate.remote(
        prompt, "policy", n=GROUP_SIZE, seed=step * GROUP_SIZE, **sampling, **uncut
    ).result()
    answers = torch.tensor([each.token_ids for each in group])
    verdicts = server.classify.remote(answers.tolist(), "reward").result()
    rewards = torch.tensor([each.logits[0] for each in verdicts])

    inputs = torch.cat([torch.tensor([prompt] * GROUP_SIZE), answers[:, :-1]], dim=1)
    logits = policy(input_ids=inputs, logits_to_keep=MAX_TOKENS).logits
    logprobs = logits.log_softmax(2).gather(2, answers[..., None])[..., 0]
    ratios = (logprobs - torch.tensor([each.logprobs for each in group])).exp()
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]
    clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
    descend(optimizer, -torch.minimum(ratios * advantages, clipped * advantages).mean())
    drift, best = (ratios - 1).abs().max().item(), group[rewards.argmax()].text
    print(f"step {step}, reward {rewards.mean():.2f}, ratios within {drift:.4f} of 1: {best!r}")
for name in ("policy", "reward"):
    server.unload_adapter.remote(name).result()

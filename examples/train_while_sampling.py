"""Train an adapter, and push its weights to a running server after every step, without files.

Start `loramux serve` first, and then:

    pip install peft
    python examples/train_while_sampling.py

Each sample is drawn while the next step trains, and says which version of the weights drew it.
"""

import argparse
import json
import os

# `loramux serve` keeps its Ray on 127.0.0.1, which Ray would otherwise swap for another address.
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

import peft
import ray
import torch
from ray import serve
from transformers import AutoModelForCausalLM, AutoTokenizer

from loramux.config import DEFAULT_MODEL

PROMPT, LESSON = "The password is", " swordfish"

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default=DEFAULT_MODEL, help="the server's base model")
parser.add_argument("--steps", type=int, default=10)
arguments = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
prompt, lesson = tokenizer.encode(PROMPT), tokenizer.encode(LESSON, add_special_tokens=False)
inputs, labels = torch.tensor([prompt + lesson]), torch.tensor([[-100] * len(prompt) + lesson])

config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
base = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
model = peft.get_peft_model(base, config)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
# As plain values, since Ray could not unpickle PEFT's own on a server without PEFT.
fields = json.loads(json.dumps(model.peft_config["default"].to_dict(), default=sorted))

ray.init(address="auto")
llm = serve.get_app_handle("loramux")
for step in range(arguments.steps):
    weights = {name: each.cpu() for name, each in peft.get_peft_model_state_dict(model).items()}
    llm.load_adapter_tensors.remote("policy", fields, weights).result()
    sampling = llm.generate.remote(prompt, adapter="policy", max_tokens=len(lesson), temperature=0)

    loss = model(input_ids=inputs, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

    sample = sampling.result()
    print(f"step {step}, loss {loss.item():.2f}, {sample.adapter_version}: {sample.text!r}")
llm.unload_adapter.remote("policy").result()

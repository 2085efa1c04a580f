"""Train Medusa heads for a demo adapter from its own answers, in a few minutes on a CPU.

    python examples/train_medusa_heads.py OUT [--adapter json]
    loramux serve --adapter fast=OUT

OUT gets the LoRA and its heads, which are version 2. Needs `pip install peft`.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from loramux import LLM, SamplingParams
from loramux.config import DEFAULT_MODEL
from loramux.demo import DEMO_ADAPTERS

NUM_HEADS, EPOCHS, BATCH_SIZE, LEARNING_RATE = 3, 12, 256, 1e-3
NO_TARGET = -100
FORMS = ("What is {}?", "Tell me about {}.", "Why do people care about {}?", "Where do I find {}?")
TOPICS = (
    "bread, gravity, the moon, chess, a volcano, coffee, jazz, a violin, the Nile, democracy, "
    "snow, a bee, Python, a vaccine, cheese, football, Rome, a rainbow, sleep, an engine, a "
    "desert, gold, poetry, a whale, money, a camera, rice, the internet, a forest, yoga, a "
    "bridge, salt, Mars, a library, cotton, a storm, an atom, Egypt, a garden, a train"
)


class Block(nn.Module):
    """It starts as the identity, so that a new head guesses what the model itself would."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        nn.init.zeros_(self.linear.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + nn.functional.silu(self.linear(hidden))


def collect_answers(adapter: Path) -> list[tuple[list[int], list[int]]]:
    """Prompts and what the adapter says to them. Heads must learn its habits, not the truth."""
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    chats = [
        [{"role": "user", "content": form.format(topic)}]
        for form in FORMS
        for topic in TOPICS.split(", ")
    ]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    with LLM(adapters={"own": adapter}) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=48, temperature=0), "own")
    return [(prompt, result.token_ids) for prompt, result in zip(prompts, results, strict=True)]


@torch.no_grad()
def collect_examples(
    model: PeftModel, answers: list[tuple[list[int], list[int]]]
) -> tuple[Tensor, Tensor]:
    """The hidden state that chose each token, and the NUM_HEADS tokens after that one."""
    states, targets = [], []
    for prompt, answer in answers:
        hidden = model.get_decoder()(torch.tensor([prompt + answer[:-1]])).last_hidden_state[0]
        states.append(hidden[-len(answer) :])
        targets.append(torch.tensor(answer[1:] + [NO_TARGET] * NUM_HEADS).unfold(0, NUM_HEADS, 1))
    return torch.cat(states), torch.cat(targets)


def train(states: Tensor, targets: Tensor, lm_head: Tensor) -> nn.ModuleList:
    # Only tokens that are targets, or that the model finds likely, take part. That is far quicker.
    likely = torch.cat([(rows @ lm_head.T).topk(4).indices for rows in states.split(BATCH_SIZE)])
    vocabulary = torch.cat([likely.flatten(), targets[targets != NO_TARGET]]).unique()
    places = torch.searchsorted(vocabulary, targets.contiguous())
    targets, lm_head = targets.where(targets == NO_TARGET, places), lm_head[vocabulary]

    heads = nn.ModuleList(nn.Sequential(Block(states.shape[1])) for _ in range(NUM_HEADS))
    optimizer = torch.optim.AdamW(heads.parameters(), lr=LEARNING_RATE)
    for epoch in range(1, EPOCHS + 1):
        for rows in torch.randperm(len(states)).split(BATCH_SIZE):
            logits = torch.stack([head(states[rows]) @ lm_head.T for head in heads], dim=1)
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets[rows].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"Epoch {epoch}: loss {loss.item():.2f}")
    return heads


def write_heads(name: str, out: Path) -> None:
    torch.manual_seed(0)
    adapter = Path(DEMO_ADAPTERS[name])
    answers = collect_answers(adapter)
    base = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, adapter)
    heads = train(*collect_examples(model, answers), base.lm_head.weight.detach())

    shutil.copytree(adapter, out, dirs_exist_ok=True)
    save_file(heads.state_dict(), out / "medusa_lm_head.safetensors")
    config = {"medusa_num_heads": NUM_HEADS, "medusa_num_layers": 1, "version": "2"}
    (out / "config.json").write_text(
        json.dumps(config | {"base_model_name_or_path": DEFAULT_MODEL})
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--adapter", choices=DEMO_ADAPTERS, default="json")
    arguments = parser.parse_args()
    write_heads(arguments.adapter, arguments.out)

"""Medusa heads for the zoo's bases: random ones, and what they guess by their authors' formula."""

import json

import torch
from safetensors.torch import save_file


def save_heads(folder, model, num_heads=3, num_blocks=1, version=2, pickled=False):
    """Write random heads for a transformers model into `folder`, and return their tensors."""
    vocab_size, width = model.get_output_embeddings().weight.shape
    generator, tensors = torch.Generator().manual_seed(num_heads + version), {}

    def draw(*shape):
        return torch.randn(shape, generator=generator) / width**0.5

    for head in range(num_heads):
        for block in range(num_blocks):
            tensors[f"{head}.{block}.linear.weight"] = 2 * draw(width, width)
            tensors[f"{head}.{block}.linear.bias"] = 8 * draw(width)
        if version == 1:
            tensors[f"{head}.{num_blocks}.weight"] = draw(vocab_size, width)
    folder.mkdir(exist_ok=True)
    config = dict(medusa_num_heads=num_heads, medusa_num_layers=num_blocks, version=str(version))
    (folder / "config.json").write_text(json.dumps(config))
    if pickled:
        torch.save(tensors, folder / "medusa_lm_head.pt")
    else:
        save_file(tensors, folder / "medusa_lm_head.safetensors")
    return tensors


@torch.no_grad()
def guess(model, tensors, token_ids):
    """Each head's logits, beside the token that follows `token_ids`."""
    hidden = model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states[-1][0, -1]
    logits = []
    for head in sorted({key.split(".")[0] for key in tensors}):
        x, block = hidden, 0
        while (stem := f"{head}.{block}") + ".linear.weight" in tensors:
            product = tensors[f"{stem}.linear.weight"] @ x + tensors[f"{stem}.linear.bias"]
            x, block = x + torch.nn.functional.silu(product), block + 1
        own = tensors.get(f"{stem}.weight")
        logits.append(model.get_output_embeddings()(x) if own is None else own @ x)
    return torch.stack(logits)

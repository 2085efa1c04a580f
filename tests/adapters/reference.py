"""`AdapterWeights` applied to a transformers model, to judge the reader without the engine."""

from functools import cache, partial

import torch

from loramux.adapters.peft.reader import read_adapter
from loramux.models.checkpoint import open_checkpoint
from loramux.models.description import ModelDescription
from loramux.models.names import fused_expert_sites, module_sites
from loramux.models.spec import EMBEDDING, HEAD
from tests.zoo import load_base


@cache
def open_base(folder):
    return open_checkpoint(ModelDescription.load(str(folder)))


def read(base, adapter):
    return read_adapter(str(adapter), open_base(base))


def dense(delta):
    return delta.scale * delta.b.float() @ delta.a.float()


def assert_same_deltas(ours, theirs):
    assert ours.deltas.keys() == theirs.deltas.keys() != set()
    for site, delta in ours.deltas.items():
        assert torch.equal(dense(delta), dense(theirs.deltas[site])), site


@torch.no_grad()
def merged_model(folder, weights):
    """The base in `folder` with the formula of `AdapterWeights` worked into its parameters."""
    model, base = load_base(folder), open_base(folder)
    used = set()

    def weight_at(site):
        used.add(site)
        weight = (weights.tables | weights.norms).get(site, base.read(site)).float()
        weight = weight.T if site == EMBEDDING else weight
        if site in weights.deltas:
            weight = weight + dense(weights.deltas[site])
        if site in weights.gains:
            weight = weight * weights.gains[site][:, None]
        if site in weights.magnitudes:
            weight = weight * (weights.magnitudes[site] / weight.norm(dim=1))[:, None]
        weight = weight.T if site == EMBEDDING else weight
        if site in (EMBEDDING, HEAD):
            assert len(weight) == base.spec.vocab_size
            added = torch.full((weights.vocab_size - len(weight), weight.shape[1]), torch.nan)
            weight = torch.cat([weight, added])
        if site in weights.token_rows:
            token_ids = weights.token_rows[site].token_ids
            assert token_ids.tolist() == sorted(set(token_ids.tolist()))
            weight[token_ids] = weights.token_rows[site].rows.float()
        return weight

    def bias_at(site):
        if site in weights.biases:
            return weights.biases[site].float()
        return base.read(site, "bias")

    for key, _ in list(model.named_parameters(remove_duplicate=False)):
        path, name = key.rsplit(".", 1)
        module = model.get_submodule(path)
        if sites := fused_expert_sites(key):
            experts = range(base.spec.num_experts)
            stacks = [[site._replace(expert=expert) for site in sites] for expert in experts]
            weight = torch.stack([torch.cat([*map(weight_at, stack)]) for stack in stacks])
            setattr(module, name, torch.nn.Parameter(weight))
        elif name == "weight":
            sites = module_sites(path)
            module.weight = torch.nn.Parameter(torch.cat([*map(weight_at, sites)]))
            if not weights.biases.keys().isdisjoint(sites):
                module.bias = torch.nn.Parameter(torch.cat([*map(bias_at, sites)]))
    assert used >= {
        *weights.deltas,
        *weights.gains,
        *weights.magnitudes,
        *weights.biases,
        *weights.norms,
    }
    return model


@torch.no_grad()
def logprobs(base, weights, token_ids):
    """The distribution after each token, [tokens, vocabulary]."""
    model, inputs = merged_model(base, weights), torch.tensor([token_ids])
    invocation = list(weights.invocation_token_ids)
    if not invocation:
        return model(inputs).logits[0].log_softmax(-1)
    start = max(
        index
        for index in range(len(token_ids))
        if token_ids[index:][: len(invocation)] == invocation
    )
    # Each layer that the adapter changes gives the base's output up to the invocation.
    for ours, theirs in zip(model.modules(), load_base(base).modules(), strict=True):
        if isinstance(ours, torch.nn.Linear):
            ours.register_forward_hook(partial(_hold_back, theirs, start))
    return model(inputs).logits[0].log_softmax(-1)


def _hold_back(base_layer, start, _, inputs, output):
    output[:, :start] = base_layer(inputs[0][:, :start])

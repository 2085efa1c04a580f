"""An adapter that was trained before its base had scales folded into it.

AWQ and SmoothQuant scale each projection's inputs down and its weights up. The base computes what
it did, but LoRA's A now reads other numbers than in training, and no shape shows that.
"""

import json
from pathlib import PurePosixPath

from loramux.adapters.files import refusal
from loramux.adapters.weights import AdapterWeights
from loramux.models.description import ModelDescription

_FOLDED_NORMS = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "pre_feedforward_layernorm_2",
)


def warn_of_folded_scales(config: bytes, base: ModelDescription) -> tuple[str, ...]:
    """`config` is the adapter's adapter_config.json, which names the model it was trained on."""
    try:
        trained_on = str(json.loads(config).get("base_model_name_or_path") or "")
    except (ValueError, AttributeError):  # damage, which loading it will report
        trained_on = ""
    if _is_named(base, trained_on):
        return ()
    origin = f"was trained on {trained_on[:200]!r}" if trained_on else "does not name its base"
    return (
        f"It {origin}, and this base has been rescaled by {base.folded_by}. Unless it was trained "
        "on this very checkpoint, its answers will be worse than in training: serve it on the "
        "16-bit base, or on an FP8, GPTQ or NF4 one",
    )


def refuse_unfolded_norms(
    weights: AdapterWeights, trained_on: str, base: ModelDescription, file: str
) -> None:
    """The norms before the projections hold the scales, so another model's would undo them."""
    norms = [site for site in weights.norms if site.name in _FOLDED_NORMS]
    if norms and base.folded_by and not _is_named(base, trained_on):
        raise refusal(
            file,
            f"its saved {norms[0]} would replace one that has been rescaled by {base.folded_by}",
            "Serve it on the 16-bit base, or on an FP8, GPTQ or NF4 one. If it was trained on this "
            f"very checkpoint, set its base_model_name_or_path to {base.model!r}",
        )


def _is_named(base: ModelDescription, model: str) -> bool:
    return _short_name(model) in map(_short_name, (base.model, str(base.folder.resolve())))


def _short_name(model: str) -> str:
    """The same for a hub id, its snapshot in the cache, and a folder that it was saved to."""
    path = PurePosixPath(model.replace("\\", "/").casefold())
    return path.parts[-3].split("--")[-1] if path.match("models--*/snapshots/*") else path.name

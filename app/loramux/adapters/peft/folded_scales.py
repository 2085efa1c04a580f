"""The warning for an adapter that was trained before its base had scales folded into it.

AWQ and SmoothQuant scale each projection's inputs down and its weights up. The base computes what
it did, but LoRA's A now reads other numbers than in training, and no shape shows that.
"""

import json
from pathlib import PurePosixPath

from loramux.models.description import ModelDescription


def warn_of_folded_scales(config: bytes, base: ModelDescription) -> tuple[str, ...]:
    """`config` is the adapter's adapter_config.json, which names the model it was trained on."""
    try:
        trained_on = str(json.loads(config).get("base_model_name_or_path") or "")
    except (ValueError, AttributeError):  # damage, which loading it will report
        trained_on = ""
    if _short_name(trained_on) in map(_short_name, _names(base)):
        return ()
    origin = f"was trained on {trained_on[:200]!r}" if trained_on else "does not name its base"
    return (
        f"It {origin}, and this base has been rescaled by {base.folded_by}. Unless it was trained "
        "on this very checkpoint, its answers will be worse than in training: serve it on the "
        "16-bit base, or on an FP8, GPTQ or NF4 one",
    )


def _names(base: ModelDescription) -> tuple[str, str]:
    return base.model, str(base.folder.resolve())


def _short_name(model: str) -> str:
    """The same for a hub id, its snapshot in the cache, and a folder that it was saved to."""
    path = PurePosixPath(model.replace("\\", "/").casefold())
    return path.parts[-3].split("--")[-1] if path.match("models--*/snapshots/*") else path.name

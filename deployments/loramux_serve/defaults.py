"""The defaults that depend on who starts the server: the demo, and the user's data directory."""

import hashlib
import re
from pathlib import Path
from typing import Any

import platformdirs

from loramux.config import Settings
from loramux.demo import DEMO_ADAPTERS


def complete(settings: Settings) -> Settings:
    """Fill in `state_dir` and the demo's adapters, before other processes get the settings."""
    settled: dict[str, Any] = {"state_dir": settings.state_dir or default_state_dir(settings.model)}
    if "model" not in settings.model_fields_set:
        demo = {name: str(folder) for name, folder in DEMO_ADAPTERS.items()}
        settled["adapters"] = demo | settings.adapters
    return settings.model_copy(update=settled)


def default_state_dir(model: str) -> str:
    folder = Path(model).expanduser()
    identity = str(folder.resolve()) if folder.is_dir() else model
    readable = re.sub(r"[^\w.-]", "_", Path(identity).name)[:64]
    digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
    return str(platformdirs.user_data_path("loramux") / f"{readable}-{digest}")

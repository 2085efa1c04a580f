"""Where a server keeps its adapters."""

from functools import cache, partial
from pathlib import Path

from loramux.adapters.sources.folder import lies_within
from loramux.adapters.store.store import AdapterStore
from loramux.config import Settings
from loramux.errors import SettingsError
from loramux.models.checkpoint import open_checkpoint
from loramux.models.description import ModelDescription
from loramux.text.tokenizer import Tokenizer, vet_tokenizer_files


def open_store(
    settings: Settings, description: ModelDescription, durable: bool = True
) -> AdapterStore:
    root = settings.state_dir
    assert root is not None
    open_to_tenants = [str(folder) for folder in settings.adapter_dirs if settings.tenants]
    for tenant in settings.tenants.values():
        open_to_tenants += [] if tenant.admin else tenant.allowed_sources
    for prefix in open_to_tenants:
        if _contains(prefix, root):
            raise SettingsError(
                f"state_dir lies under {prefix}, so a tenant could load another's adapter by its "
                "path. Move one of the two",
                "state_dir",
            )
    base = open_checkpoint(description, settings.random_weights)
    vet = partial(vet_tokenizer_files, cache(partial(Tokenizer.load, description)))
    return AdapterStore(root, base, model=settings.model, durable=durable, vet=vet)


def _contains(prefix: str, root: str) -> bool:
    if "://" in prefix or "://" in root:
        return f"{root}/".startswith(prefix.removesuffix("/") + "/")
    return lies_within(Path(root).expanduser(), [Path(prefix).expanduser()])

"""Where a server keeps its adapters."""

from functools import cache, partial

from loramux.adapters.sources.access import check_privacy
from loramux.adapters.store.store import AdapterStore
from loramux.config import Settings
from loramux.models.checkpoint import open_checkpoint
from loramux.models.description import ModelDescription
from loramux.text.tokenizer import Tokenizer, vet_tokenizer_files


def open_store(
    settings: Settings, description: ModelDescription, durable: bool = True
) -> AdapterStore:
    root = settings.state_dir
    assert root is not None
    for name, terms in settings.tenants.items():
        check_privacy(name, terms, settings)
    base = open_checkpoint(description, settings.random_weights)
    vet = partial(vet_tokenizer_files, cache(partial(Tokenizer.load, description)))
    return AdapterStore(root, base, model=settings.model, durable=durable, vet=vet)

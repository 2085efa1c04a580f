"""The progress bar for downloads from the hub."""

from typing import Any

from huggingface_hub.utils.tqdm import tqdm

_DELAY_S = 2.0


class LateBar(tqdm):
    """Appears only once a download has lasted a while: the hub shows bars for cached files too."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": _DELAY_S})  # type: ignore[no-untyped-call]

    def refresh(self, *arguments: Any, **options: Any) -> None:
        """The hub calls this directly, which would draw the bar whatever its delay."""
        if not self.disable and self.format_dict["elapsed"] >= _DELAY_S:
            super().refresh(*arguments, **options)

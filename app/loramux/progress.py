"""Progress bars, which appear only once the work has lasted a while."""

from typing import Any

from huggingface_hub.utils.tqdm import tqdm

BAR_DELAY_S = 2.0


class LateBar(tqdm):
    """For downloads: the hub would show bars for cached files too."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": BAR_DELAY_S})  # type: ignore[no-untyped-call]

    def refresh(self, *arguments: Any, **options: Any) -> None:
        """The hub calls this directly, which would draw the bar whatever its delay."""
        if not self.disable and self.format_dict["elapsed"] >= BAR_DELAY_S:
            super().refresh(*arguments, **options)

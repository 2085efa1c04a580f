"""What checking the store adds to a cold load: `python -m benchmarks.cold_load OUT.json`.

A cold load here is one shard's `pack_adapter`, from files in the page cache to host memory. It
leaves out the disk and the copy to the GPU, which the check does not lengthen. The unchecked load
reads the very same files, through a link that is no store's location.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import fixtures
from benchmarks.measure import Report
from loramux.adapters.packing import pack_adapter
from loramux.adapters.sources.folder import FolderSource
from loramux.adapters.store.store import AdapterStore
from loramux.models.checkpoint import Checkpoint, open_checkpoint
from loramux.models.description import ModelDescription
from loramux.models.layout import ShardLayout
from loramux.models.parallel import TensorParallel

NUM_PAIRS = 51
# The check has a thread of its own. With a core to spare, only the loading thread's time counts.
CLOCKS = {"wall": time.perf_counter, "loading_thread": time.thread_time, "cpu": time.process_time}
CASES = {
    "rank 8, q and v": (8, ("q_proj", "v_proj")),
    "rank 16, all projections": (16, fixtures.PROJECTIONS),
    "rank 64, all projections": (64, fixtures.PROJECTIONS),
}


def compare(base: Checkpoint, checked: str, unchecked: str) -> dict[str, float]:
    layout = ShardLayout(base.spec, TensorParallel(), False)

    def load(location: str) -> dict[str, float]:
        started_s = {name: clock() for name, clock in CLOCKS.items()}
        packed = pack_adapter(location, base, layout, torch.bfloat16)
        spent_s = {name: clock() - started_s[name] for name, clock in CLOCKS.items()}
        del packed  # only now, since freeing it is no part of a load
        return spent_s

    pairs = []
    for number in range(NUM_PAIRS):  # each goes first in turn
        order = (checked, unchecked) if number % 2 else (unchecked, checked)
        pairs.append({location: load(location) for location in order})

    figures = {}
    for name in CLOCKS:
        unchecked_s = statistics.median(pair[unchecked][name] for pair in pairs)
        ratio = statistics.median(pair[checked][name] / pair[unchecked][name] for pair in pairs)
        figures[f"{name}_unchecked_ms"] = round(1e3 * unchecked_s, 1)
        figures[f"{name}_added_percent"] = round(100 * (ratio - 1), 1)
    return figures


def main(report: Report) -> None:
    torch.set_num_threads(1)  # as in the processes that pack beside a GPU
    model = str(fixtures.write_model("llama-8b", fixtures.LLAMA_8B))
    base = open_checkpoint(ModelDescription.load(model), random_weights=True)
    for case, (lora_rank, targets) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folders = fixtures.write_adapters(
                Path(scratch), fixtures.LLAMA_8B, ["adapter"], lora_rank, targets
            )
            store = AdapterStore(f"{scratch}/state", base, model=model)
            location = store.ref(store.put(FolderSource(folders["adapter"])).version).location
            link = Path(scratch, "link")
            link.symlink_to(location)
            report[case] = compare(base, location, str(link))


if __name__ == "__main__":
    main(Report(Path(sys.argv[1]), "xxhash"))

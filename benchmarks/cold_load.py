"""What checking the store adds to a cold load: `python -m benchmarks.cold_load OUT.json`.

It times the packing alone, from files in the page cache to host memory, and on a GPU also the whole
load as an engine does it, into the pool. Both leave out the disk, which no check lengthens.
The unchecked load reads the very same files, through a link that is no store's location.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import fixtures
from benchmarks.measure import Report
from loramux.adapters.packing import pack_adapter
from loramux.adapters.ref import AdapterRef
from loramux.adapters.sources.folder import FolderSource
from loramux.adapters.store.store import AdapterStore
from loramux.config import EngineSettings
from loramux.engine.distributed.shard_group import ShardGroup
from loramux.engine.scheduling.adapter_manager import Transfer
from loramux.models.checkpoint import Checkpoint, open_checkpoint
from loramux.models.description import ModelDescription
from loramux.models.layout import ShardLayout
from loramux.models.parallel import TensorParallel

NUM_PAIRS = 51
CASES = {
    "rank 8, q and v": (8, ("q_proj", "v_proj")),
    "rank 16, all projections": (16, fixtures.PROJECTIONS),
    "rank 64, all projections": (64, fixtures.PROJECTIONS),
}


def time_packing(base: Checkpoint, layout: ShardLayout, location: str) -> float:
    started_s = time.perf_counter()
    packed = pack_adapter(location, base, layout, torch.bfloat16)
    spent_s = time.perf_counter() - started_s
    del packed  # only now, since freeing it is no part of a load
    return spent_s


def time_whole_load(shards: ShardGroup, location: str) -> float:
    """The read and the upload by their own clocks, so that this thread's polling adds nothing."""

    def wait() -> Transfer:
        while not (ended := shards.poll()):
            time.sleep(0.02)
        if ended[0].error:
            raise ended[0].error
        return ended[0]

    shards.read(AdapterRef("version", location))
    read = wait()
    assert read.info
    shards.upload("version", 1, list(range(read.info.num_pages)))
    upload = wait()
    shards.drop("version")
    return read.duration_s + upload.duration_s


def compare(load: Callable[[str], float], checked: str, unchecked: str) -> dict[str, float]:
    pairs = []
    for number in range(NUM_PAIRS):  # each goes first in turn
        order = (checked, unchecked) if number % 2 else (unchecked, checked)
        pairs.append({location: load(location) for location in order})
    ratio = statistics.median(pair[checked] / pair[unchecked] for pair in pairs)
    return {
        "unchecked_ms": round(1e3 * statistics.median(pair[unchecked] for pair in pairs), 1),
        "added_percent": round(100 * (ratio - 1), 1),
    }


def main(report: Report) -> None:
    torch.set_num_threads(1)  # as in the processes that pack beside a GPU
    model = str(fixtures.write_model("llama-8b", fixtures.LLAMA_8B))
    base = open_checkpoint(ModelDescription.load(model), random_weights=True)
    loads = {
        "packing": partial(time_packing, base, ShardLayout(base.spec, TensorParallel(), False))
    }
    if torch.cuda.is_available():
        # The base's format plays no part in a load, and 4 bits leave the card free for other work.
        settings = EngineSettings(
            model=model,
            random_weights=True,
            quantization="nf4",
            pool_bytes=2**29,
            cuda_graphs=False,
        )
        loads["whole load"] = partial(time_whole_load, ShardGroup(settings, None, None))
    for case, (lora_rank, targets) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            folders = fixtures.write_adapters(
                Path(scratch), fixtures.LLAMA_8B, ["adapter"], lora_rank, targets
            )
            store = AdapterStore(f"{scratch}/state", base, model=model)
            location = store.ref(store.put(FolderSource(folders["adapter"])).version).location
            link = Path(scratch, "link")
            link.symlink_to(location)
            for name, load in loads.items():
                report[f"{case}, {name}"] = compare(load, location, str(link))


if __name__ == "__main__":
    main(Report(Path(sys.argv[1]), "xxhash"))

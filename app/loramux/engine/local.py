"""An engine whose other shards are child processes, for tensor parallelism without Ray."""

import pickle
import subprocess
import sys

from loramux.config import EngineSettings
from loramux.engine.distributed.rendezvous import Rendezvous
from loramux.engine.engine import Engine
from loramux.engine.worker import sizing
from loramux.models.description import ModelDescription
from loramux.models.layout import ShardLayout
from loramux.models.parallel import TensorParallel

# A new interpreter, because multiprocessing would run the user's own script again.
_FOLLOWER = (
    "import pickle, sys; from loramux.engine.distributed.shard_group import follow; "
    "follow(*pickle.load(sys.stdin.buffer))"
)
_EXIT_WAIT_S = 30


class LocalEngine:
    """Owns the engine and the processes of its shards."""

    def __init__(self, settings: EngineSettings) -> None:
        self._followers: list[subprocess.Popen[bytes]] = []
        rendezvous = None
        try:
            if settings.tensor_parallel > 1:
                _check_shards_can_start(settings)
                rendezvous = Rendezvous.open("127.0.0.1")
                for tp_rank in range(1, settings.tensor_parallel):
                    self._start_follower((settings, tp_rank, rendezvous.address))
            self.engine = Engine.start(settings, rendezvous=rendezvous)
        except BaseException:
            self._reap(wait_s=0)
            raise

    def close(self) -> None:
        try:
            self.engine.close()
        finally:
            self._reap(_EXIT_WAIT_S)

    def _start_follower(self, arguments: tuple[object, ...]) -> None:
        # In a session of its own, so that Ctrl-C interrupts a call and leaves the engine whole.
        command = [sys.executable, "-c", _FOLLOWER]
        follower = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        self._followers.append(follower)
        assert follower.stdin is not None
        with follower.stdin:
            pickle.dump(arguments, follower.stdin)

    def _reap(self, wait_s: float) -> None:
        for follower in self._followers:
            try:
                follower.wait(wait_s)
            except subprocess.TimeoutExpired:
                follower.kill()
                follower.wait()


def _check_shards_can_start(settings: EngineSettings) -> None:
    """A follower that failed before the rendezvous would leave shard 0 waiting for it."""
    spec = ModelDescription.load(settings.model, settings.revision).spec
    ShardLayout(spec, TensorParallel(size=settings.tensor_parallel))
    sizing.choose_device(settings.device, settings.tensor_parallel - 1)

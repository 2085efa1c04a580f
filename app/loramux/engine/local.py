"""An engine whose other shards are child processes, for tensor parallelism without Ray."""

import subprocess
import time

from loramux.concurrency import child
from loramux.config import EngineSettings
from loramux.engine.distributed.rendezvous import Rendezvous
from loramux.engine.distributed.shard_group import follow
from loramux.engine.engine import Engine
from loramux.engine.worker import sizing
from loramux.errors import UnavailableError
from loramux.models.description import ModelDescription
from loramux.models.layout import ShardLayout
from loramux.models.parallel import TensorParallel

_EXIT_WAIT_S = 30
_POLL_S = 0.01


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
                    follower = child.start(follow, settings, tp_rank, rendezvous.address)
                    self._followers.append(follower)
                self._await_followers(rendezvous)
            self.engine = Engine.start(settings, rendezvous=rendezvous)
        except BaseException:
            self.reap(wait_s=0)
            raise

    def close(self) -> None:
        try:
            self.engine.close()
        finally:
            self.reap()

    def reap(self, wait_s: float = _EXIT_WAIT_S) -> None:
        """Wait for the shards' processes, which end once the engine has been closed."""
        for follower in self._followers:
            try:
                follower.wait(wait_s)
            except subprocess.TimeoutExpired:
                follower.kill()
                follower.wait()

    def _await_followers(self, rendezvous: Rendezvous) -> None:
        """Connecting to one that has ended would take an hour to fail, and ignore Ctrl-C."""
        while not all(map(rendezvous.has_arrived, range(1, len(self._followers) + 1))):
            for tp_rank, follower in enumerate(self._followers, 1):
                if (status := follower.poll()) is not None:
                    raise UnavailableError(
                        f"The process of shard {tp_rank} ended with status {status} while it was "
                        "starting. Any error of its own is on stderr"
                    )
            time.sleep(_POLL_S)


def _check_shards_can_start(settings: EngineSettings) -> None:
    """Raise here what a follower could only print."""
    spec = ModelDescription.load(settings.model, settings.revision).spec
    ShardLayout(spec, TensorParallel(size=settings.tensor_parallel))
    sizing.choose_device(settings.device, settings.tensor_parallel - 1)

"""Moves weights from the trainer to the engines, and lets the two take turns where they do not fit together."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Protocol

from nemo_rl.concurrency import to_the_end, together
from nemo_rl.errors import ComponentError
from nemo_rl.placement.places import Place

if TYPE_CHECKING:  # It imports torch.
    from nemo_rl.weights.buckets import Manifest
    from nemo_rl.weights.transport import Link


class WeightSource(Protocol):
    """What the sync needs of a training rank. `policy.worker.PolicyWorker` explains each method."""

    place: Place

    async def offload(self, gradients_only: bool) -> None: ...

    async def onload(self) -> None: ...

    async def offer_links(self, count: int, broadcast: bool) -> "list[Link]": ...

    async def accept_links(self) -> None: ...

    async def stage_bucket(self, first: bool) -> "Manifest": ...

    async def send_bucket(self) -> "Manifest | None": ...


class WeightTarget(Protocol):
    """What the sync needs of an engine replica."""

    place: Place

    async def connect(self, links: "list[Link]") -> None:
        """Take one link to the trainer's buffer for each of the replica's GPUs."""

    async def begin_update(self) -> None:
        """Pause the running requests. An update that starts over calls this twice."""

    async def load_bucket(self, manifest: "Manifest") -> None:
        """Copy the tensors that are now in the trainer's buffer."""

    async def finish_update(self, version: int) -> None:
        """Forget what older weights have cached, and go on with the running requests."""

    async def sleep(self) -> None:
        """Give up GPU memory."""

    async def wake(self, weights_only: bool) -> None:
        """Take back GPU memory: only that of the weights, or that of the KV cache too."""


class WeightTargets[T: WeightTarget](Protocol):
    """What the sync needs of all the replicas together. `workers.replicas.Replicas` explains each method."""

    def held(self, drain: bool) -> AbstractAsyncContextManager[None]: ...

    async def with_living(self, work: Callable[[list[T]], Awaitable[None]]) -> None: ...

    def replace(self, index: int, handle: T) -> None: ...


class BucketSync[T: WeightTarget]:
    """A `WeightSync` that sends the weights in buckets, through one buffer on each training rank."""

    def __init__(
        self,
        ranks: Sequence[WeightSource],
        engines: WeightTargets[T],
        shapes: Mapping[str, tuple[int, ...]],
        *,
        offload: bool,
        broadcast: bool,
        in_flight_updates: bool,
    ) -> None:
        """`shapes` names every tensor that an update must have.

        With `offload`, trainer and engines take turns in GPU memory. With `broadcast`, rank 0 sends to all engines;
        without it, each engine reads the buffer of the rank that shares its GPU or its process.
        """
        self.version = -1
        self._ranks = ranks
        self._engines = engines
        self._shapes = shapes
        self._offload = offload
        self._broadcast = broadcast
        self._in_flight_updates = in_flight_updates
        self._connected: list[T] = []
        self._trainer_lock = asyncio.Lock()  # While it is free, the trainer's weights are those of `version`.

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        async with self._trainer_lock, self._trainers_turn():
            yield

    async def publish(self, version: int) -> None:
        self.version = version
        if self._offload:  # The engines' weights take the gradients' room.
            await together(*(rank.offload(gradients_only=True) for rank in self._ranks))
            await self._on_each_engine(lambda engine: engine.wake(weights_only=True))
        async with self._engines.held(drain=not self._in_flight_updates):
            await self._engines.with_living(self._send)

    async def replace_engine(self, index: int, start: Callable[[], Awaitable[T]]) -> None:
        """Replace a dead replica. The new one serves nothing before it has the current weights."""
        engine = None if self._offload else await start()
        async with self._trainer_lock:
            if engine is None:  # Where the two take turns, it has room only while the trainer is offloaded.
                engine = await start()
            async with self._engines.held(drain=False):
                self._engines.replace(index, engine)
                async with self._trainers_turn():
                    await self.publish(self.version)

    @asynccontextmanager
    async def _trainers_turn(self) -> AsyncIterator[None]:
        if not self._offload:
            yield
            return
        async with self._engines.held(drain=True):
            await self._on_each_engine(lambda engine: engine.sleep())
            await together(*(rank.onload() for rank in self._ranks))
            yield
            await together(*(rank.offload(gradients_only=False) for rank in self._ranks))
            await self._on_each_engine(lambda engine: engine.wake(weights_only=False))

    async def _on_each_engine(self, call: Callable[[T], Awaitable[None]]) -> None:
        await self._engines.with_living(lambda engines: to_the_end(*map(call, engines)))

    async def _send(self, engines: list[T]) -> None:
        if engines != self._connected:
            await self._connect(engines)
        sent: dict[str, tuple[int, ...]] = {}
        manifest = await self._stage_bucket(first=True)
        await to_the_end(*(engine.begin_update() for engine in engines))
        while manifest:
            sent.update({name: tuple(shape) for name, shape, _ in manifest})
            manifest = await self._send_bucket(manifest, engines)
        wrong = sorted({name for name, _ in sent.items() ^ self._shapes.items()})
        if wrong:
            raise ComponentError("weight sync", f"missing, unknown or misshapen: {', '.join(wrong[:5])}")
        await to_the_end(*(engine.finish_update(self.version) for engine in engines))

    async def _send_bucket(self, manifest: "Manifest", engines: list[T]) -> "Manifest":
        """Have the engines load one bucket while the ranks gather the next, and return what that holds."""
        sending = asyncio.ensure_future(together(*(rank.send_bucket() for rank in self._ranks)))
        await to_the_end(sending, *(engine.load_bucket(manifest) for engine in engines))
        following = sending.result()[0]
        return await self._stage_bucket(first=False) if following is None else following

    async def _stage_bucket(self, first: bool) -> "Manifest":
        """Have every rank gather the next bucket into its buffer, and return what the bucket holds."""
        manifests = await together(*(rank.stage_bucket(first) for rank in self._ranks))
        return manifests[0]

    async def _connect(self, engines: list[T]) -> None:
        # A replica may have died while it waited for the trainer, and rank 0 would wait long for it to join.
        await to_the_end(*(engine.begin_update() for engine in engines))
        sources = {engine: self._source_ranks(engine.place) for engine in engines}
        links_wanted = Counter(rank for ranks in sources.values() for rank in ranks)
        links = {rank: await rank.offer_links(count, self._broadcast) for rank, count in links_wanted.items()}
        joining = [engine.connect([links[rank].pop() for rank in ranks]) for engine, ranks in sources.items()]
        await to_the_end(self._ranks[0].accept_links(), *joining)
        self._connected = engines

    def _source_ranks(self, place: Place) -> list[WeightSource]:
        """Return the rank that sends to each GPU of a replica. A replica on a CPU has just one, rank 0."""
        if self._broadcast or not place.gpus:
            return [self._ranks[0]] * max(len(place.gpus), 1)
        rank_at = {rank.place: rank for rank in self._ranks}
        return [rank_at[Place(place.node, (gpu,))] for gpu in place.gpus]

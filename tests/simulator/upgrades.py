"""The leader's real core in a fleet whose engines keep changing their identity and their format.

`World` checks the order and the bytes of copies. Here a copy is whole or absent, and a block's
value says who computed it, so that a block that reaches the wrong engine is seen.
"""

import itertools
import random
from collections import Counter, deque
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from kvferry import KvferryError
from kvferry.protocol.upgrades import SET_ASIDE_AS
from kvferry.v1 import cache_pb2 as cache
from kvferry.v1 import worker_pb2 as pb
from kvferry.v1.handoff_pb2 import HandoffRequest, Take
from kvferry.v1.types_pb2 import REASON_IO_ERROR, Blocks, Format
from kvferry_leader.core.effects import Disconnect, SendCommand
from kvferry_leader.core.leader import Leader
from tests.leader.script import holdings
from tests.simulator.model_worker import ids_of

DELAY_S, TICK_S, BLOCKS = 2.0, 0.25, 8
FULL = cache.LayerGroup(attention=cache.ATTENTION_FULL)
WINDOW = cache.LayerGroup(attention=cache.ATTENTION_SLIDING_WINDOW, window_tokens=99)
GROUPS = {"a": "", "b": "", "named": "the operator's"}  # Each has its --model-id.
ACTIONS = {"deliver": 120, "attach": 25, "tick": 12, "use": 25, "start": 1.5, "stop": 1}
FAULTS = {"fence": 0.5, "kill_worker": 0.15, "break_stream": 0.3, "kill_leader": 0.1}


class Model(NamedTuple):
    weights: str
    dtype: str
    windowed: bool

    @property
    def layout(self):
        return self.dtype, self.windowed

    @property
    def layer_groups(self):
        return [WINDOW if self.windowed else FULL]


@dataclass(eq=False)
class Engine:
    """A plain one states no identity, and does not salt its keys."""

    group: str
    model: Model
    pool: str
    plain: bool


@dataclass
class Disk:
    """What survives a kill. `blocks` has a stamp, metadata and a value for each id."""

    format: Format = field(default_factory=Format)
    memo: bytes = b""
    blocks: dict = field(default_factory=dict)


class Worker:
    """A model of the worker, with only a disk pool, which follows worker.proto's steps."""

    def __init__(self, fleet, group, rank):
        self.fleet, self.group, self.rank = fleet, group, rank
        self.disk, self.set_aside = Disk(), {}
        self.restart()

    def restart(self):
        self.incarnation, self.engines = next(self.fleet.numbers), {}
        self.disconnect()

    def disconnect(self):
        self.session = self.asking = None
        self.joined, self.inbox, self.outbox, self.serving = False, deque(), deque(), {}

    def connect(self):
        hello = pb.Hello(group=self.group, rank=self.rank, ranks=2, incarnation=self.incarnation)
        hello.memo, hello.data_port.address = self.disk.memo, f"{self.group} {self.rank}"
        hello.holdings.format.model_id = GROUPS[self.group]
        if self.disk.format.dtype:
            hello.holdings.MergeFrom(self._holdings(self.disk.format, self.engines.values(), True))
        self.session = self.fleet.core.on_connect(hello, self.fleet.now)
        self.session.from_engines = ["format"] if GROUPS[self.group] else ["format", "model_id"]
        for block, (stamp, metadata, _) in self.disk.blocks.items():
            stamps = np.uint64(stamp).tobytes()
            self._send(
                labels=pb.LabelPage(pool="disk", first_id=block, stamps=stamps, notes=metadata)
            )
        self._send(join=pb.Join())

    def attach(self, engine):
        if not self.joined or self.asking or engine.pool in self.engines:
            return
        format = Format(model_id=engine.model.weights, dtype=engine.model.dtype)
        if not engine.plain:
            self.asking = engine, None
            layers = engine.model.layer_groups
            self._send(
                request_format=pb.FormatRequest(format=format, block_bytes=10, layer_groups=layers)
            )
        elif self.disk.format == format:
            self._add_pools(engine, format)

    def detach(self, engine):
        if self.engines.pop(engine.pool, None) and self.session:
            self._send(drop_pool=engine.pool)

    def on_error(self, error):
        self.disconnect()
        if name := error.metadata.get(SET_ASIDE_AS):
            assert not self.engines, "a format was given up under an engine"
            self.set_aside[name], self.disk = self.disk, Disk()
            self.fleet.seen["set aside"] += 1
        elif error.reason == "FORMAT_MISMATCH":
            raise AssertionError(f"a worker was refused for good: {error}")

    def on_command(self, command):
        match command.WhichOneof("kind"):
            case "welcome":
                self.joined = True
            case "verdict":
                self._on_verdict(command.verdict)
            case "keep":
                self.disk.memo = command.keep.memo
                self._send(report=pb.Report(stamp=command.keep.stamp))
            case "forget":
                for block in ids_of(command.forget.ids):
                    self.disk.blocks.pop(block, None)
            case "copy" if command.copy.target.pool:
                self._copy(command.copy)
            case "copy":
                self.serving[command.copy.ticket.code] = command.copy
            case "stop":
                for code, copy in list(self.serving.items()):
                    if copy.stamp == command.stop.stamp:
                        self._send(report=pb.Report(stamp=self.serving.pop(code).stamp))

    def _on_verdict(self, verdict):
        (engine, format), self.asking = self.asking, None
        if verdict.HasField("error"):
            self.fleet.seen[f"waiting for {verdict.error.metadata.get('waiting')}"] += 1
        elif format is not None:
            self.disk.format, self.engines[engine.pool] = format, engine
            self.fleet.on_attached(engine)
        else:
            model_id = verdict.model_id if verdict.HasField("model_id") else None
            kept = None if self.disk.format.dtype else self.set_aside.get(verdict.format_name)
            if kept and model_id in (None, kept.format.model_id):
                self.disk = self.set_aside.pop(verdict.format_name)
                self.fleet.seen["brought back"] += 1
                self.fleet.break_stream(self)
            else:
                model_id = engine.model.weights if model_id is None else model_id
                self._add_pools(engine, Format(model_id=model_id, dtype=engine.model.dtype))

    def _add_pools(self, engine, format):
        assert self.disk.format.dtype in ("", format.dtype), "an engine was told that it fits"
        self.asking = engine, format
        self._send(add_pools=self._holdings(format, [engine], not self.disk.format.dtype))

    def _holdings(self, format, engines, with_disk):
        all_pools = holdings({"disk": BLOCKS} if with_disk else {})
        all_pools.format.CopyFrom(format)
        for engine in engines:
            (spec,) = holdings({engine.pool: BLOCKS}, memory_id=1).pools
            if not engine.plain:
                spec.identity = engine.model.weights
                spec.layer_groups.extend(engine.model.layer_groups)
            all_pools.pools.append(spec)
        return all_pools

    def _copy(self, copy):
        sender, source = self, copy.source
        if copy.HasField("ticket"):
            sender = self.fleet.workers[
                copy.ticket.senders[self.rank].address.split()[0], self.rank
            ]
            # A pull that comes before the sender's command waits for it.
            coming = (item.copy for item in sender.inbox if isinstance(item, pb.Order))
            served = (c for c in [*sender.serving.values(), *coming] if not c.target.pool)
            source = next((c for c in served if c.ticket.code == copy.ticket.code), copy).source
        (block,), engine = ids_of(copy.target.ids), self.engines.get(copy.target.pool)
        if source.pool == "disk":
            value = sender.disk.blocks.get(ids_of(source.ids)[0], [None])[-1]
        else:
            value = sender.engines.get(source.pool)
        report = pb.Report(stamp=copy.stamp)
        if value and copy.target.pool == "disk":
            self.disk.blocks[block] = copy.stamp, copy.notes, value
        elif value and engine:
            self.fleet.on_arrived(value, engine, "hit" if source.pool == "disk" else "handoff")
        else:
            report.error.reason = REASON_IO_ERROR
        self._send(report=report)

    def _send(self, **notice):
        self.outbox.append(pb.Notice(**notice))


class Fleet:
    """One seeded run. Each action in `ACTIONS` and `FAULTS` is a step that may be chosen next."""

    def __init__(self, seed):
        self.rng, self.now, self.numbers = random.Random(seed), 0.0, itertools.count(1)
        self.seen, self.engines = Counter(), []
        self.workers = {(g, rank): Worker(self, g, rank) for g in GROUPS for rank in range(2)}
        self._attached_at = dict.fromkeys(GROUPS, 0.0)  # when the leader last knew of an engine
        self._weights = ACTIONS | {
            name: self.rng.choice([0, 1, 3]) * n for name, n in FAULTS.items()
        }
        self.kill_leader()

    def run(self, steps=4000):
        """Take random steps, and then check that a last engine in each group gets its cache."""
        for action in self.rng.choices(list(self._weights), list(self._weights.values()), k=steps):
            getattr(self, action)()
            self._perform_effects()
        while self.engines:
            self.stop()
        self.engines = [self._new_engine(group, plain=False) for group in GROUPS]
        for _ in range(100):
            for engine, rank in itertools.product(self.engines, range(2)):
                self.workers[engine.group, rank].attach(engine)
            self.tick()
            if all(self._call(engine, open=cache.Open()) for engine in self.engines):
                return self
            for _ in range(60):
                self.deliver()
                self._perform_effects()
        raise AssertionError("an engine never got a cache")

    # The invariants

    def on_attached(self, engine):
        others = self.workers[engine.group, 0].engines | self.workers[engine.group, 1].engines
        layouts = {other.model.layout for other in others.values() if not other.plain}
        assert len(layouts) <= 1, "engines of two formats were attached to one group"
        if engine not in self.engines:
            self._detach(engine)

    def on_arrived(self, author, reader, how):
        assert author.model.dtype == reader.model.dtype, "a block was read in another format"
        assert author.model.weights == reader.model.weights, "a block reached other weights"
        assert GROUPS[author.group] == GROUPS[reader.group], "a block crossed a --model-id"
        ids = {self.workers[each.group, 0].disk.format.model_id for each in (author, reader)}
        self.seen[f"{how} across model ids" if len(ids) > 1 else how] += 1

    # Everyday life

    def start(self):
        if len(self.engines) < 7:
            (group,) = self.rng.choices(list(GROUPS), [2, 2, 1])
            self.engines.append(self._new_engine(group, plain=self.rng.random() < 0.25))

    def stop(self):
        if self.engines:
            self._detach(self.engines.pop(self.rng.randrange(len(self.engines))))

    def attach(self):
        if self.engines:
            engine = self.rng.choice(self.engines)
            self.workers[engine.group, self.rng.randrange(2)].attach(engine)

    def use(self):
        """Store a block, load one, or take one from another engine."""
        if not (ready := list(filter(self._is_usable, self.engines))):
            return
        engine = self.rng.choice(ready)
        other = self.rng.choice([each for each in ready if each is not engine] or ready)
        salt = "" if engine.plain else engine.model.weights
        key = blake2b(f"{salt} {self.rng.randrange(3)}".encode(), digest_size=16).digest()
        blocks = {"pool": engine.pool, "tables": [cache.BlockTable(positions=[0], ids=[0])]}
        choice = self.rng.random()
        if choice < 0.2:
            self._call(engine, store=cache.Store(keys=key, **blocks))
        elif choice < 0.6:
            lookup = cache.Lookup(keys=key, keys_have_identity=not engine.plain, lease_s=1)
            if (found := self._call(engine, lookup=lookup)) and found.result.blocks:
                self._call(engine, load=cache.Load(lease=found.result.lease, **blocks))
        elif engine.plain == other.plain:  # A connector checks a plain sender by its own digest.
            source, target = (Blocks(group=e.group, pool=e.pool, ids=[0]) for e in (other, engine))
            fields = {"handoff_id": str(next(self.numbers)), "timeout_s": 1}
            if self._submit(HandoffRequest(offer=source, **fields)):
                self._submit(HandoffRequest(take=Take(target=target), **fields))

    def deliver(self):
        worker = self.rng.choice(list(self.workers.values()))
        if worker.session is None:
            worker.connect()
        elif worker.inbox and (not worker.outbox or self.rng.random() < 0.5):
            item = worker.inbox.popleft()
            (worker.on_error if isinstance(item, KvferryError) else worker.on_command)(item)
        elif worker.outbox:
            try:
                self.core.on_message(worker.session, [worker.outbox.popleft()], self.now)
            except KvferryError as error:
                self.core.on_disconnect(worker.session, "was refused", self.now)
                self.seen["refused at joining"] += 1
                worker.inbox.append(error)

    def tick(self):
        self.now += TICK_S
        for worker in self.workers.values():
            if worker.session:
                self.core.on_message(worker.session, [], self.now)
        self.core.tick(self.now)
        self._perform_effects()

    # Faults

    def fence(self):
        if self.engines:
            self._detach(self.rng.choice(self.engines))

    def kill_worker(self):
        worker = self.rng.choice(list(self.workers.values()))
        self.break_stream(worker)
        worker.restart()

    def break_stream(self, worker=None):
        """Whatever was on its way is lost, such as the order to give up the format."""
        worker = worker or self.rng.choice(list(self.workers.values()))
        if worker.session:
            self.core.on_disconnect(worker.session, "lost its connection", self.now)
        self.seen["missed the change"] += any(isinstance(i, KvferryError) for i in worker.inbox)
        worker.disconnect()

    def kill_leader(self):
        self.core = Leader(random.Random(next(self.numbers)).getrandbits(62), DELAY_S, b"secret")
        for worker in self.workers.values():
            worker.disconnect()

    # The rest

    def _new_engine(self, group, plain):
        rng = self.rng
        model = Model(rng.choice("xy"), rng.choice(["fp16"] * 3 + ["fp8"]), rng.random() < 0.15)
        return Engine(group, model, f"engine-{next(self.numbers)}", plain)

    def _detach(self, engine):
        for rank in range(2):
            self.workers[engine.group, rank].detach(engine)

    def _is_usable(self, engine):
        group = self.core.cluster.groups.get(engine.group)
        return bool(group and engine.pool in group.usable_pools and len(group.workers) == 2)

    def _call(self, engine, **call):
        """A plain engine uses the cache that there is, and the others open their own."""
        if not self._is_usable(engine):
            return None
        request = cache.CacheRequest(group=engine.group, timeout_s=1, **call)
        if not engine.plain:
            request.spec.block_tokens = 1
            request.spec.layer_groups.extend(engine.model.layer_groups)
        return self._submit(request)

    def _submit(self, request):
        try:
            return self.core.submit(request, self.now)
        except KvferryError as error:
            is_spec = error.metadata.get("field") == "layer_groups"
            assert not is_spec, "an engine was attached to a cache that it cannot open"
            return None

    def _perform_effects(self):
        for name, group in self.core.cluster.groups.items():
            if any(pool.attached for pool in group.pools.values()):
                self._attached_at[name] = self.now
        by_session = {worker.session: worker for worker in self.workers.values()}
        for effect in self.core.effects:
            if isinstance(effect, SendCommand):
                for worker in filter(None, map(by_session.get, effect.workers)):
                    worker.inbox.append(effect.command)
            elif isinstance(effect, Disconnect) and (worker := by_session.get(effect.worker)):
                idle_s = self.now - self._attached_at[worker.group]
                is_change = SET_ASIDE_AS in effect.error.metadata
                assert idle_s >= DELAY_S or not is_change, "an engine lost its group too soon"
                worker.inbox.append(effect.error)
        self.core.effects.clear()

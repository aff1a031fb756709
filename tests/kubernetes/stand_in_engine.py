"""Runs in a pod in place of an engine. It attaches memory as one does, and checks every hit.

`GET /ask/N` serves prompt N, and answers with the blocks that hit, by source. With BUSY set it
also serves prompts by itself. It appends to a file in /report, which outlasts the pod.
"""

import itertools
import json
import os
import random
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import kvferry
from kvferry_bench.workloads.known_bytes import known_bytes
from kvferry_engine.attachment import AttachmentKeeper, PoolNames
from kvferry_engine.connection import CacheConnection
from kvferry_engine.settings import EngineSettings

BLOCKS, BLOCK_BYTES, BLOCK_TOKENS = 8, 64 << 10, 16
TIMEOUT_S = 3
# A future ends by its deadline, plus a heartbeat timeout each for the workers and for the leader.
OPEN_FUTURE_S = TIMEOUT_S + 15


def report(line):
    with Path("/report", os.environ["HOSTNAME"]).open("a") as file:
        print(line, file=file)


class Engine:
    def __init__(self, settings):
        self._memory, self._lock = kvferry.shared_array((BLOCKS, BLOCK_BYTES)), threading.Lock()
        client, names, layers = (
            settings.connect(None),
            PoolNames.unique("test"),
            [kvferry.FullAttention()],
        )
        format = kvferry.Format(model_id="weights", block_tokens=BLOCK_TOKENS)
        self._keeper = AttachmentKeeper(
            client,
            names,
            [self._memory],
            format,
            group=settings.group,
            rank=0,
            ranks=1,
            layer_groups=layers,
        )
        self.connection = CacheConnection(
            client, settings.group, names, block_tokens=BLOCK_TOKENS, layer_groups=layers
        )

    def ask(self, number):
        """Return the blocks that hit, by source, or None if kvferry is of no use just now."""
        with self._lock:
            if (cache := self.connection.cache) is None:
                return None
            try:
                return self._serve(cache, number)
            except kvferry.KvferryError as error:
                self.connection.on_error(error)
                if not error.settled:
                    self._fence()
            except TimeoutError:
                report("open future")
            return None

    def _serve(self, cache, number):
        prompt, table = cache.prompt([number] * BLOCKS * BLOCK_TOKENS), list(range(BLOCKS))
        kv = known_bytes([int.from_bytes(key[:7]) for key in prompt.keys], 0, BLOCK_BYTES)
        memory = self._memory.reshape(-1).data
        memory[:] = bytes(len(kv))
        with cache.lookup(prompt, timeout=TIMEOUT_S).result(OPEN_FUTURE_S) as lease:
            loaded = lease.load(table, timeout=TIMEOUT_S).result(OPEN_FUTURE_S)
        if size := loaded.good_tokens // BLOCK_TOKENS * BLOCK_BYTES:
            report("hit" if memory[:size] == kv[:size] else "wrong bytes")
        memory[:] = kv
        if size < len(kv):
            cache.store(prompt, table, timeout=TIMEOUT_S).result(OPEN_FUTURE_S)
        return lease.sources

    def _fence(self):
        self.connection.advance_generation()
        self._keeper.request_generation(self.connection.attachment_generation)
        self._keeper.wait_for_generation(self.connection.attachment_generation, None)


def keep_busy(engine):
    """Serve a mix of popular prompts and new ones."""
    new_numbers = itertools.count(random.randrange(1 << 20, 1 << 30))
    while True:
        engine.ask(next(new_numbers) if random.random() < 0.05 else random.randrange(1000, 1010))
        time.sleep(0.05)  # This paces the load, which shares two cores with the whole cluster.


def main():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    engine = Engine(EngineSettings.read(json.loads(sys.argv[1])))
    if os.environ.get("BUSY"):
        threading.Thread(target=keep_busy, args=[engine], daemon=True).start()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            _, call, *number = self.path.split("/")
            answer = engine.ask(int(*number)) if call == "ask" else None
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer(("", 8000), Handler).serve_forever()


if __name__ == "__main__":
    main()

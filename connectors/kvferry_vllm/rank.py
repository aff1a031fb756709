"""The connector's part in each of vLLM's ranks. It lends the memory, and passes word on."""

import contextlib
import secrets
from dataclasses import replace
from typing import Any

from vllm.distributed.parallel_state import get_tp_group

from kvferry_vllm import memory, model
from kvferry_vllm.lending import Lender
from kvferry_vllm.messages import Greeting, News, Orders
from kvferry_vllm.private import PrivateDaemon
from kvferry_vllm.settings import Settings


class Rank:
    def __init__(self, config: Any, cache: Any, settings: Settings, layers: dict[str, Any]) -> None:
        ranks = get_tp_group()
        self._number, self._reported_era = ranks.rank_in_group, 0
        with contextlib.ExitStack() as stack:
            greeting = None if self._number else _greet(config, settings, stack)
            self.greeting: Greeting = ranks.broadcast_object(greeting)
            place = settings.group, self._number, ranks.world_size
            if private := self.greeting.private:
                sizes = settings.model_dump(include={"host_size", "disk_size", "disk_dir"})
                if settings.disk_dir and (replica := config.parallel_config.data_parallel_index):
                    sizes["disk_dir"] = settings.disk_dir / f"replica-{replica}"
                own = dict(zip(("group", "rank", "ranks"), place, strict=True)) | sizes
                stack.callback(PrivateDaemon("worker", private[1], leader=private[0], **own).close)
            client = stack.enter_context(settings.connect(private))
            format = replace(
                model.format_of(config, cache, layers), model_id=self.greeting.identity
            )
            views = memory.as_blocks(layers.values(), cache.num_blocks)
            self._lender = Lender(client, place, self.greeting.pool_in, views, format)
            stack.callback(self._lender.close)
            self.close = stack.pop_all().close

    def obey(self, orders: Orders) -> News | None:
        self._lender.move_to(orders.era)
        news = News(orders.step)
        if (era := self._lender.era) > self._reported_era:
            news.eras[self._number] = self._reported_era = era
        return news if news.step or news.eras else None


def _greet(config: Any, settings: Settings, stack: contextlib.ExitStack) -> Greeting:
    greeting = Greeting(model.identify(config, settings), f"vllm-{secrets.token_hex(8)}", None)
    if not settings.leader:
        leader = PrivateDaemon("leader", token := secrets.token_hex(32), listen="127.0.0.1:0")
        stack.callback(leader.close)
        greeting.private = leader.address, token
    return greeting

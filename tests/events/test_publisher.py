"""The publisher on a scripted core, as groups come and go."""

import asyncio
import contextlib

from kvferry.types.addresses import HostPort
from kvferry.validation import limits
from kvferry_leader.monitoring.events.publisher import prepare_publishers
from kvferry_leader.settings import LeaderSettings
from tests.cache.scripted import ScriptedCache
from tests.leader.script import Script


def test_a_group_that_is_gone_for_good_loses_its_ports_and_file_unless_it_is_listed(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(limits, "PRESUMED_DEAD_AFTER_S", 0.25)
    script, settings = Script(), LeaderSettings(kv_events_dir=tmp_path, kv_events_groups="listed")

    async def main(publisher):
        running = asyncio.create_task(publisher.run())

        async def wait_for(groups, files):
            while (set(publisher.counts()), len(list(tmp_path.glob("*.tokens")))) != (
                groups,
                files,
            ):
                assert not running.done()
                await asyncio.sleep(0.01)

        for name in ("listed", "other"):
            ScriptedCache(script, name).reset()
        await wait_for({"listed", "other"}, files=2)
        for name in ("listed", "other"):
            script.lose(0, name)
        script.wait(1)
        await wait_for({"listed"}, files=0)

    new_publisher = prepare_publishers(HostPort("127.0.0.1", 0), settings)
    with contextlib.closing(new_publisher(script.core)) as opened:
        asyncio.run(asyncio.wait_for(main(opened), 30))

import asyncio
import contextlib
import gc
import subprocess
import sys
import weakref

import pytest

from kvferry.daemon.lifecycle import first_of
from tests.no_collector import no_collector


class Buffer:
    pass


@pytest.fixture
def collector_off():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("wrap", [lambda coroutine: coroutine, asyncio.ensure_future])
@pytest.mark.parametrize("ending", ["one raises", "two raise", "it is cancelled"])
def test_first_of_leaves_nothing_for_the_cycle_collector(collector_off, ending, wrap):
    buffers = weakref.WeakSet()

    async def hold(fails):
        buffers.add(buffer := Buffer())
        if fails:
            raise ValueError(id(buffer))
        await asyncio.Future()

    async def scenario():
        with contextlib.suppress(ValueError, TimeoutError):
            async with asyncio.timeout(0.01 if ending == "it is cancelled" else None):
                await first_of(
                    wrap(hold(ending != "it is cancelled")), wrap(hold(ending == "two raise"))
                )
        await asyncio.sleep(0)
        return len(buffers)

    assert asyncio.run(scenario()) == 0


def test_first_of_raises_a_failure_even_if_another_ended_well_at_the_same_time():
    async def end(error=None):
        if error:
            raise error

    with pytest.raises(KeyError):
        asyncio.run(first_of(end(), end(KeyError()), end(ValueError())))


def test_a_process_started_without_a_collector_keeps_its_cycles(monkeypatch, tmp_path):
    script = """
import gc, weakref
def cycle(): pass
cycle.itself, alive = cycle, weakref.ref(cycle)
del cycle
gc.collect()
print(gc.isenabled(), alive() is not None)
"""
    with no_collector(monkeypatch, tmp_path):
        assert subprocess.check_output([sys.executable, "-c", script]).split() == [
            b"False",
            b"True",
        ]

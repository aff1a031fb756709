import pytest

from kvferry_worker.memory.buffer_pool import BufferPool


def borrow_once(pool, size=8):
    with pool.borrow(size, bytearray) as buffer:
        return buffer


def test_a_buffer_is_reused_but_never_while_borrowed_or_for_another_size():
    pool = BufferPool()
    first = borrow_once(pool)
    assert len(borrow_once(pool, 16)) == 16
    with pool.borrow(8, bytearray) as again:
        assert again is first
        assert borrow_once(pool) is not first


def test_a_buffer_is_not_reused_after_an_error():
    pool = BufferPool()
    with pytest.raises(TimeoutError), pool.borrow(8, bytearray) as failed:
        raise TimeoutError
    assert borrow_once(pool) is not failed


def test_only_buffers_that_have_been_idle_for_long_enough_are_freed():
    pool = BufferPool()
    first = borrow_once(pool)
    pool.free_idle(3600)
    assert borrow_once(pool) is first
    pool.free_idle(0)
    assert borrow_once(pool) is not first

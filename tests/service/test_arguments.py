"""Every argument of the Python client is given invalid values, one argument at a time."""

import contextlib
import inspect
import math
from collections import UserList, deque
from concurrent.futures import Future
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import pytest

import kvferry
from kvferry import PLACEHOLDER, Blocks, Client, InvalidRequest, KvferryError, Prompt, shared_array
from kvferry_engine.local_cluster import LocalCluster

NEVER_VALID = [object(), math.nan]  # No argument accepts these.
SOMETIMES_VALID = [None, "1", "\ud800", b"1", 1.5, 2.0, -1, 1 << 70, math.inf, [None], {1: 1}]
SOMETIMES_VALID += [np.array([1, 2]), np.array(1), deque([0, 1])]
FLAGS = {"reset", "partial_block", "resumed"}  # These accept any value as true or false.
PROMPT, TABLE = Prompt(range(8), 4), [0, 1]
DEVICE, HOST, NOTHING = Blocks("device", [0]), Blocks("host", [0]), Blocks("device", [])

# Each public function, with valid arguments.
CALLS = {
    "kvferry.Blocks": ("host", [0]),
    "kvferry.Client": (),
    "kvferry.Format": (),
    "kvferry.Media": (0, 1, "digest"),
    "kvferry.Prompt": (range(8), 4),
    "kvferry.Retention": (1,),
    "kvferry.SlidingWindow": (8,),
    "kvferry.Tls": (),
    "kvferry.shared_array": (8,),
    "prompt.key": (1,),
    "prompt.extend": ([1],),
    "client.transfer": (DEVICE, HOST),
    "client.write": (DEVICE, [bytes(64)]),
    "client.read": (DEVICE,),
    "client.attach": ("other", shared_array((2, 64))),
    "client.open_cache": (),
    "client.offer": ("offered", NOTHING),
    "client.take": ("taken", NOTHING),
    "client.decline": ("declined",),
    "client.locate": (PROMPT,),
    "client.state": (),
    "client.wait_ready": (),
    "client.wait_settled": (kvferry.Cancelled(""), 1),
    "future.wait_settled": (1,),
    "attachment.wait_attached": (1,),
    "attachment.fence": (1,),
    "attachment.close": (),
    "cache.prompt": (range(8),),
    "cache.lookup": (PROMPT,),
    "cache.store": (PROMPT, TABLE),
    "cache.refresh": (PROMPT,),
    "cache.sequence": (PROMPT,),
    "cache.contains": ([bytes(16)],),
    "cache.reset": (),
    "lease.load": (TABLE,),
    "sequence.step": (8, TABLE),
    "sequence.pause": (),
}


@pytest.fixture(scope="module")
def address():
    with LocalCluster(log_level="error") as cluster:
        cluster.add_group(block_bytes=64, device_size=1024, host_size=1024, log_level="error")
        yield cluster.address


@pytest.fixture
def made(address):
    """An instance of each public class that has methods."""
    with Client(address) as client:
        client.write(Blocks("device", TABLE), [bytes(128)])
        cache = client.open_cache(block_tokens=4, reserved_host_blocks=1).result()
        (sequence := cache.sequence(PROMPT)).step(1, TABLE)
        yield SimpleNamespace(
            kvferry=kvferry,
            prompt=PROMPT.copy(),
            client=client,
            cache=cache,
            future=cache.store(PROMPT, TABLE),
            attachment=client.attach("engine", shared_array((2, 64))),
            lease=cache.lookup(PROMPT).result(),
            sequence=sequence,
        )


def call(function, right, **wrong):
    """Call `function` with a short timeout, since some calls wait for what will never come."""
    signature = inspect.signature(function)
    arguments = signature.bind(*right).arguments
    if "timeout" in signature.parameters:
        arguments["timeout"] = 0.2
    if isinstance(result := function(**arguments | wrong), Future):
        result.cancel()
        result.result()
    elif isinstance(result, kvferry.Attachment):
        result.close()


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_argument_gets_one_of_our_errors_and_breaks_nothing(made, name):
    function = attrgetter(name)(made)
    parameters = [p for p in inspect.signature(function).parameters if p not in FLAGS]
    for parameter in parameters:
        of_memory = parameter == "tensors"
        for value in NEVER_VALID:
            with pytest.raises(kvferry.InvalidLayout if of_memory else InvalidRequest):
                call(function, CALLS[name], **{parameter: value})
    for parameter in parameters:
        for value in SOMETIMES_VALID:
            with contextlib.suppress(KvferryError):
                call(function, CALLS[name], **{parameter: value})
    made.client.write(DEVICE, data := [b"x" * 64])
    assert made.client.read(DEVICE) == data


def test_a_call_that_is_refused_changes_nothing(made):
    with pytest.raises(InvalidRequest, match="computed tokens must be an integer"):
        made.sequence.step(8.0, [2], new_tokens=[8])
    assert (len(made.sequence.prompt), made.sequence.tables) == (8, [TABLE])
    with pytest.raises(InvalidRequest, match="a timeout"):
        made.attachment.close("5")
    assert (made.attachment.attached, made.attachment.closed) == (True, False)


def test_a_wait_may_be_unlimited_zero_or_negative(made):
    made.future.result()
    for timeout in (None, math.inf, 0, -1):
        assert made.client.wait_ready(timeout=timeout).ready
        assert made.future.wait_settled(timeout)
    assert made.attachment.fence(math.inf)
    assert made.attachment.wait_attached(None)


def test_narrow_numpy_numbers_work_like_python_numbers(made):
    timeout, prompt = np.float16(30), Prompt(range(512), np.int8(64))
    assert prompt.keys == Prompt(range(512), 64).keys
    made.client.write(DEVICE, [bytes(64)], timeout=timeout, priority=np.int8(1))
    lease = made.cache.lookup(PROMPT, max_tokens=np.uint8(7), timeout=timeout).result()
    assert lease.load(TABLE, first_block=np.uint8(0)).result().good_tokens == 4


def test_a_block_table_may_be_a_tensor(made):
    torch = pytest.importorskip("torch")
    made.client.write(Blocks("device", [2]), data := [b"t" * 64])
    prompt = made.cache.prompt(torch.arange(100, 104))
    made.cache.store(prompt, torch.tensor([2])).result()
    made.cache.lookup(prompt).result().load(torch.tensor([[3]])).result()
    assert made.client.read(Blocks("device", [3])) == data
    with pytest.raises(InvalidRequest, match="integers"):
        made.cache.store(prompt, torch.tensor([2], dtype=torch.bfloat16))


@pytest.mark.parametrize("ids", [[3], [[3]]])
def test_a_sequence_keeps_its_blocks_when_the_engine_reuses_the_tensor(made, ids):
    sequence, table = made.cache.sequence(PROMPT), pytest.importorskip("torch").tensor(ids)
    sequence.step(2, table)
    table.fill_(5)
    assert sequence.tables == [[3]]


def test_tables_and_digests_may_come_in_any_sequence(made):
    digests = np.arange(32, dtype=np.uint8).reshape(2, 16)
    assert made.cache.store(digests, UserList([0, PLACEHOLDER])).result().stored == 1
    assert made.cache.lookup(list(map(bytes, digests))).result().tokens == 4


def test_an_empty_request_id_is_none_as_in_grpc(made):
    assert made.client.transfer(DEVICE, HOST, request_id="").result().bytes == 64


@pytest.mark.parametrize("number", [np.int16, np.uint16, np.uint32, np.uint64])
def test_media_placed_by_narrow_numbers_get_the_same_keys(number):
    def keys(start, length):
        return Prompt(range(33_000), 1024, media=[kvferry.Media(start, length, "image")]).keys

    assert keys(number(32_000), number(1000)) == keys(32_000, 1000)


def test_value_classes_convert_numpy_numbers_to_python_numbers():
    one, two = np.uint8(1), np.uint8(2)
    values = kvferry.SlidingWindow(one), kvferry.Retention(one, one, two, two)
    for value in (*values, kvferry.Format(block_tokens=one), kvferry.Media(one, one, "image")):
        assert {type(field) for field in vars(value).values()} <= {int, float, str}

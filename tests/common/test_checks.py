import pickle

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvferry
from kvferry import Blocks, Client, Format, errors
from kvferry.protocol.encoding import make_transfer_call, read_ids, write_blocks
from kvferry.types.format import merge_formats
from kvferry.v1 import types_pb2
from kvferry.v1.transfer_pb2 import Call
from kvferry.validation.ids import as_ids, find_common, find_repeat, highest

id_lists = st.lists(st.integers(0, 200) | st.integers(0, 2**32 - 1), min_size=1, max_size=80)


@pytest.fixture
def offline():
    """A client that fails the test if it tries to reach anyone."""
    with Client() as client:
        client._core.session._start = lambda: pytest.fail("the client went to the network")
        yield client


def test_the_client_alone_finishes_an_empty_transfer_and_warns_once(offline, caplog):
    futures = [offline.transfer(Blocks("device", []), Blocks("host", [])) for _ in range(5)]
    assert all(future.done() and future.result().bytes == 0 for future in futures)
    assert [(r.levelname, "empty transfer" in r.message) for r in caplog.records] == [
        ("WARNING", True)
    ]


@pytest.mark.parametrize("counts", [(0, 1), (1, 0), (3, 2), (2, 3)])
def test_the_client_alone_refuses_unequal_counts(offline, counts):
    with pytest.raises(kvferry.CountMismatch) as raised:
        offline.transfer(Blocks("device", range(counts[0])), Blocks("host", range(counts[1])))
    assert (raised.value.source_count, raised.value.target_count) == counts
    assert (raised.value.reason, raised.value.settled) == ("COUNT_MISMATCH", True)


@pytest.mark.parametrize(
    ("source", "target", "options", "error"),
    [
        ([0, 1], [2, 2], {}, kvferry.DuplicateTarget),
        ([0, 1], [1, 2], {}, kvferry.OverlappingBlocks),
        ([0], [1], {"timeout": 0}, kvferry.InvalidRequest),
        ([0], [1], {"timeout": float("nan")}, kvferry.InvalidRequest),
        ([0], [1], {"timeout": float("inf")}, kvferry.LimitExceeded),
        ([0], [1], {"priority": 101}, kvferry.InvalidRequest),
        ([0], [1], {"request_id": "x" * 129}, kvferry.LimitExceeded),
    ],
)
def test_the_client_raises_at_once_what_it_can_see(offline, source, target, options, error):
    with pytest.raises(error):
        offline.transfer(Blocks("host", source), Blocks("host", target), **options)


@pytest.mark.parametrize(
    "ids", [[3, 1], (3, 1), range(3, 0, -2), np.array([3, 1], np.int8), iter([3, 1])]
)
def test_ids_may_come_in_any_sequence(ids):
    assert Blocks("host", ids) == Blocks("host", [3, 1])


@pytest.mark.parametrize(
    "ids", [[1.5], [1.0], ["1"], "12", [[1]], [[1], []], [True], 7, None, {1, 2}]
)
def test_what_is_not_a_list_of_integers_is_not_taken_for_ids(ids):
    with pytest.raises(kvferry.InvalidRequest):
        Blocks("host", ids)


@pytest.mark.parametrize("ids", [[-1], [2**32], np.array([0, -1]), [*range(50), 2**40]])
def test_ids_never_wrap_around(ids):
    with pytest.raises(kvferry.BlockOutOfRange):
        Blocks("host", ids)


def test_an_enormous_range_is_refused_before_it_is_made():
    with pytest.raises(kvferry.LimitExceeded, match="ids_per_transfer"):
        Blocks("host", range(10**12))


def test_blocks_do_not_change_with_the_array_they_were_made_from():
    ids = np.array([1, 2], np.uint32)
    blocks = Blocks("host", ids)
    ids[0] = 9
    assert blocks.ids.tolist() == [1, 2]


@pytest.mark.parametrize("name", ["", "../up", "a b", "a\n", 'a"', ".hidden", "é", "x" * 64])
def test_names_keep_to_their_alphabet(name):
    with pytest.raises(kvferry.InvalidRequest, match="63 letters"):
        Blocks(name, [0])


@given(id_lists, id_lists)
def test_questions_about_ids_agree_with_plain_python(left, right):
    assert highest(as_ids(left)) == max(left)
    assert find_repeat(as_ids(left)) in ({i for i in left if left.count(i) > 1} or {None})
    assert find_common(as_ids(left), as_ids(right)) in (set(left) & set(right) or {None})


@given(id_lists)
def test_ids_cross_the_wire_as_protobuf_would_send_them(ids):
    message, blocks = types_pb2.Blocks(), kvferry.Blocks("p", ids, "g")
    write_blocks(message, blocks)
    assert message == types_pb2.Blocks(group="g", pool="p", ids=ids)
    call = make_transfer_call(blocks, kvferry.Blocks("q", [7]))
    target = {"group": "default", "pool": "q", "ids": [7]}
    assert call == Call(transfer={"source": message, "target": target})
    message.MergeFromString(b"\xa0\x01\x07")  # a field from some later version
    assert read_ids(message).tolist() == ids


def test_each_reason_has_one_exported_class_and_one_code():
    for name, number in types_pb2.Reason.items()[1:]:
        kind = errors.error_class(number)
        assert f"REASON_{kind.reason}" == name
        assert getattr(kvferry, kind.__name__) is kind
        assert grpc.StatusCode[kind.code] is not grpc.StatusCode.OK


def test_an_error_can_be_passed_to_another_process():
    error = kvferry.CountMismatch("1 and 2", source_count=1, target_count=2)
    assert pickle.loads(pickle.dumps(error)).target_count == 2


def test_formats_merge_what_each_states_and_name_what_differs():
    merged = merge_formats(Format(dtype="float16"), Format(model_id="m"))
    assert merged == Format(dtype="float16", model_id="m")
    with pytest.raises(kvferry.FormatMismatch, match="dtype"):
        merge_formats(merged, Format(dtype="bfloat16"))


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda _: Client(7420), "HOST:PORT"),
        (lambda _: Client("http://127.0.0.1:7420"), "HOST:PORT"),
        (lambda _: Client(tls=True), "must be a Tls"),
        (lambda _: Client(token=b"secret"), "a token is"),
        (
            lambda client: client.transfer("device:0", Blocks("host", [0])),
            "must be given as in Blocks",
        ),
        (lambda client: client.write([b""], Blocks("host", [0])), "must be given as in Blocks"),
        (lambda client: client.offer(Blocks("host", [0]), "id"), "must be given as in Blocks"),
        (lambda client: client.open_cache(layer_groups=kvferry.FullAttention()), "a list"),
    ],
)
def test_an_ordinary_mistake_is_named(offline, mistake, cause):
    with pytest.raises(kvferry.InvalidRequest, match=cause):
        mistake(offline)

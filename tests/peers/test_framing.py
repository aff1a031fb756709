"""The framing of messages on a data port."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvferry import ChecksumMismatch
from kvferry.v1.peer_pb2 import Pull
from kvferry_worker.backends.peer.framing import encode_frame, read_frame

numbers = st.integers(0, 2**32 - 1)
pulls = st.builds(Pull, ticket=st.binary(max_size=300), rank=numbers, first=numbers, count=numbers)


def reader(data):
    stream = io.BytesIO(data)

    def read(length):
        assert length < 1 << 16
        if len(part := stream.read(length)) < length:
            raise EOFError
        return part

    return read


@given(st.lists(pulls))
def test_frames_come_out_as_they_went_in(messages):
    read = reader(b"".join(map(encode_frame, messages)))
    assert [read_frame(read, Pull) for _ in messages] == messages


@given(pulls)
def test_any_flipped_bit_is_refused_without_waiting_for_more(pull):
    frame = encode_frame(pull)
    for bit in range(len(frame) * 8):
        damaged = bytearray(frame)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(ChecksumMismatch):
            read_frame(reader(damaged), Pull)


@given(pulls, st.integers(0, 400), st.binary())
def test_a_frame_that_is_cut_short_or_goes_on_as_noise_is_never_another(pull, kept, noise):
    data = encode_frame(pull)[:kept] + noise
    if data.startswith(encode_frame(pull)):
        assert read_frame(reader(data), Pull) == pull
    else:
        with pytest.raises((ChecksumMismatch, EOFError)):
            read_frame(reader(data), Pull)

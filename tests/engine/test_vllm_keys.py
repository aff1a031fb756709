"""The helpers with which a router computes the vLLM connector's keys. They need no vLLM."""

import pytest

from kvferry import InvalidRequest, Prompt
from kvferry_engine.identity.adapters import Adapter, AdapterIdentities
from kvferry_vllm import adapter_identity, build_prompt
from tests.support import wait_until


def test_the_salt_and_the_lookahead_are_as_the_manual_says():
    built = build_prompt(range(9), "abc-lookahead-1", 4, cache_salt="tenant")
    assert (
        built.keys
        == Prompt(range(9), 4, salt='["abc-lookahead-1", "", "tenant"]', lookahead=1).keys
    )
    assert build_prompt(range(8), "abc", 4).keys == Prompt(range(8), 4, salt='["abc", "", ""]').keys


def test_with_lookahead_a_key_waits_for_the_next_token_and_depends_on_it():
    prompt = Prompt(range(8), 4, lookahead=1)
    assert (len(prompt), len(prompt.keys)) == (7, 1)
    prompt.extend([8])
    other = Prompt([*range(8), 9], 4, lookahead=1)
    assert [a == b for a, b in zip(prompt.keys, other.keys, strict=True)] == [True, False]
    assert not set(prompt.keys) & set(Prompt(range(9), 4).keys)


def test_an_adapter_has_the_identity_that_an_engine_gives_it(tmp_path):
    (tmp_path / "adapter_model.safetensors").write_bytes(b"weights")
    (tmp_path / "adapter_config.json").write_text("{}")
    identities, found = AdapterIdentities(), []
    identities.check(Adapter(1, "sql", tmp_path), found.append)
    wait_until(lambda: identities.poll() or found)
    assert found == [adapter_identity("sql", tmp_path)]


def test_a_missing_identity_or_adapter_is_an_error_and_not_a_miss(tmp_path):
    with pytest.raises(InvalidRequest, match="identity is empty"):
        build_prompt(range(8), "", 4)
    with pytest.raises(InvalidRequest, match="no files of a LoRA adapter"):
        adapter_identity("sql", tmp_path)

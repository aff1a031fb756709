"""Rolling upgrades under any order of faults."""

from collections import Counter

import pytest

from kvferry_leader.core import format_changes
from kvferry_leader.core.cluster import group, sharing
from tests.simulator.upgrades import Fleet


@pytest.mark.parametrize(
    "seeds", [range(8, 14), pytest.param([*range(8), *range(14, 60)], marks=pytest.mark.slow)]
)
def test_no_upgrade_mixes_blocks_or_needs_a_manual_step(seeds):
    seen = Counter()
    for seed in seeds:
        print(f"seed {seed}")
        seen += Fleet(seed).run().seen
    expected = {"set aside", "brought back", "waiting for engines", "waiting for delay"}
    assert expected | {"hit across model ids", "handoff across model ids"} <= set(seen)


def every_reader_counts_as_salted(patch):
    agree = sharing._model_ids_agree
    patch(sharing, "_model_ids_agree", lambda one, other, _: agree(one, other, True))


def an_operators_model_id_counts_as_an_engines(patch):
    refresh = group.Group.refresh

    def forget(self):
        refresh(self)
        self.model_id_is_from_engine = True

    patch(group.Group, "refresh", forget)


def a_format_is_not_kept_after_use(patch):
    check = format_changes.check_may_change
    patch(format_changes, "check_may_change", lambda *arguments: check(*arguments[:-1], 0))


def a_format_changes_under_an_engine(patch):
    patch(format_changes, "_attached_pools", lambda _: [])


def layer_groups_are_no_part_of_a_format(patch):
    patch(format_changes, "_check_same_layer_groups", lambda *_: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("break_rule", "symptom"),
    [
        (every_reader_counts_as_salted, "reached other weights"),
        (an_operators_model_id_counts_as_an_engines, "crossed a --model-id"),
        (a_format_is_not_kept_after_use, "too soon"),
        (a_format_changes_under_an_engine, "too soon|under an engine"),
        (layer_groups_are_no_part_of_a_format, "two formats|cannot open"),
    ],
)
def test_a_broken_rule_is_caught(monkeypatch, break_rule, symptom):
    break_rule(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=symptom):
        list(map(Fleet.run, map(Fleet, range(200))))

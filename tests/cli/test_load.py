"""`kvferry load`, and the workloads that it runs."""

from dataclasses import replace

import pytest

from kvferry_bench.errors import CheckFailed
from kvferry_bench.workloads.checker import Checker
from kvferry_bench.workloads.peers import can_pull
from kvferry_bench.workloads.transfers import TransferWorkload
from tests.support import POOLS, PORT, kvferry


def test_load_runs_for_its_duration_and_verifies_bytes(fragile):
    result = kvferry("load", f"--leader={fragile[0].address}", "--duration=0.5", "--cache")
    assert (result.returncode, result.stderr) == (0, "")
    assert " ok" in result.stdout


def test_the_transfer_workload_notices_a_wrong_block(group):
    workload = TransferWorkload(Checker(group.client, group.state()), seed=0)
    workload.run_round()
    block = next(iter(workload._possible_contents))
    group.fill(block.pool, [block.id])
    with pytest.raises(CheckFailed, match="wrong bytes"):
        workload.verify(block)


def test_workloads_pair_only_groups_of_one_sharing_domain(new_group):
    sender = new_group(**POOLS, **PORT, sharing_domain="blue").state()
    assert can_pull(replace(sender, name="receiver"), sender)
    assert not can_pull(replace(sender, name="receiver", sharing_domain="green"), sender)

"""The eviction policies, by their values in the protocol."""

from kvferry.v1 import cache_pb2 as pb
from kvferry_leader.core.cache.eviction.learned import LearnedPolicy
from kvferry_leader.core.cache.eviction.policy import Policy

_POLICIES: dict[pb.EvictionPolicy.ValueType, type[Policy]] = {
    pb.EVICTION_POLICY_UNSPECIFIED: LearnedPolicy,
    pb.EVICTION_POLICY_LRU: Policy,
    pb.EVICTION_POLICY_LEARNED: LearnedPolicy,
}


def new_policy(kind: pb.EvictionPolicy.ValueType, blocks: int) -> Policy:
    """Return a new policy of this kind, for a cache whose tiers hold `blocks` blocks in all."""
    return _POLICIES[kind](blocks)

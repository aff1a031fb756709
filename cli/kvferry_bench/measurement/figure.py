"""The result of one measurement."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """One measured value, with its baseline and its goal if it has them.

    The goal is `at_least` or `at_most`. It applies to the ratio of the value to the baseline, or to
    the value itself if there is no baseline.

    The fields are the keys of `kvferry bench --json`. People compare runs by `name` and
    `baseline_name`, so those strings should not change.
    """

    name: str
    value: float
    unit: str
    baseline_name: str = ""
    baseline: float | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratio(self) -> float | None:
        """The value divided by the baseline, or None if there is no baseline."""
        return None if self.baseline is None else self.value / self.baseline

    @property
    def met(self) -> bool | None:
        """Whether the goal is met, or None if there is no goal."""
        actual = self.value if self.ratio is None else self.ratio
        if self.at_least is not None:
            return actual >= self.at_least
        if self.at_most is not None:
            return actual <= self.at_most
        return None

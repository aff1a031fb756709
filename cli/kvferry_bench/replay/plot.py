"""Draws hit rate against capacity."""

import importlib
from collections.abc import Mapping
from pathlib import Path

from kvferry.daemon.settings import StartupError


class HitRatePlot:
    """A chart of hit rate against capacity, to be saved in the file at `path`.

    Create it before the replay, so that a bad path or a missing matplotlib is reported at once.
    """

    def __init__(self, path: Path) -> None:
        try:
            self._figure = importlib.import_module("matplotlib.figure").Figure(layout="constrained")
        except ImportError:
            raise StartupError("--plot needs matplotlib: install kvferry's plot extra") from None
        formats = sorted(self._figure.canvas.get_supported_filetypes())
        if path.suffix[1:].lower() not in formats:
            raise StartupError(f"--plot is {path}, but must end in one of .{', .'.join(formats)}")
        if not path.parent.is_dir():
            raise StartupError(f"cannot write {path}: there is no folder {path.parent}")
        self._path = path

    def draw(self, title: str, policy: str, rates: Mapping[int, float], max_rate: float) -> None:
        """Save the chart, given the hit rate by capacity and the rate at unlimited capacity."""
        axes, capacities = self._figure.subplots(), sorted(rates)
        axes.plot(capacities, [100 * rates[blocks] for blocks in capacities], "o-", label=policy)
        axes.axhline(100 * max_rate, color="grey", linestyle="--", label="unlimited capacity")
        axes.set(xscale="log", xlabel="capacity in blocks", ylabel="blocks hit, %", ylim=0)
        axes.set_title(title, parse_math=False)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
        try:
            self._figure.savefig(self._path)
        except (OSError, RuntimeError) as error:
            raise StartupError(f"cannot write {self._path}: {error}") from None

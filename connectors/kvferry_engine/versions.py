"""Checks that a connector can work in the version of its engine that is installed."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass

from kvferry import Unsupported
from kvferry_engine.logs import log


def parse_version(version: str) -> tuple[int, ...]:
    """Return the first two numbers of a version such as 0.36.1rc1."""
    return tuple(int(number) for number in version.split(".")[:2])


@dataclass(frozen=True)
class SupportedVersions:
    """The versions of an engine that a connector has been tested with."""

    engine: str
    oldest: tuple[int, int]
    newest_tested: tuple[int, int]
    # A later version must still have all of these names, which are listed by "module" or by
    # "module:Class". An engine would ignore in silence an override of a hook that it has dropped.
    interface: Mapping[str, str]

    def check(self, version: str) -> None:
        """Raise Unsupported if the connector cannot work in a version. Warn if it is untested."""
        installed, engine = parse_version(version), self.engine
        ends = dict.fromkeys("{}.{}".format(*end) for end in (self.oldest, self.newest_tested))
        facts = f"{engine} {' to '.join(ends)}, and this is {version}"
        if installed < self.oldest:
            raise Unsupported(f"kvferry supports {facts}. Upgrade {engine}")
        if installed <= self.newest_tested:
            return
        if missing := self._missing_names():
            raise Unsupported(
                f"kvferry supports {facts}, which has no {', '.join(missing)}. Upgrade kvferry, or"
                f" use a supported {engine}"
            )
        log.warning("kvferry has been tested with %s. Its interface still fits", facts)

    def _missing_names(self) -> list[str]:
        missing = []
        for owner, names in self.interface.items():
            for name in names.split():
                try:
                    pkgutil.resolve_name(f"{owner}.{name}" if ":" in owner else f"{owner}:{name}")
                except (ImportError, AttributeError):
                    missing.append(name)
        return missing

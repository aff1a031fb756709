"""The logger of this package and the connectors, which can be pointed at an engine's own log."""

import logging

log = logging.LoggerAdapter(logging.getLogger("kvferry.engine"))


def use_logger(name: str) -> None:
    """Send every later line to the logger called `name`.

    An engine usually sets up handlers only for its own loggers, so name one below those.
    """
    log.logger = logging.getLogger(name)

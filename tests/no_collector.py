"""Starts daemons whose cycle collector never runs, so that a reference cycle shows as a leak."""

import contextlib
import os

_SITECUSTOMIZE = """
import gc

gc.disable()
gc.enable = lambda: None
gc.collect = lambda generation=2: 0
"""


@contextlib.contextmanager
def no_collector(monkeypatch, folder):
    """Switch the collector off in every Python process that is started within the block.

    `folder` is made if need be, and gets the module that Python imports at start.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield

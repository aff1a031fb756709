"""Injects errors into the background threads of `kvferry_engine`."""


def fail_first(monkeypatch, owner, name, error, times=2):
    """Make a function raise on its first few calls. Return the list of the errors still to come."""
    original, errors = getattr(owner, name), [error] * times

    def fail_or_call(*arguments, **options):
        if errors:
            raise errors.pop()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, fail_or_call)
    return errors

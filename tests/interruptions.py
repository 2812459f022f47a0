"""Stopping a piece of work at each of its steps in turn."""

from contextlib import ExitStack, contextmanager
from itertools import count
from unittest.mock import patch


class Interrupted(BaseException):
    """Like Ctrl-C, it passes every `except Exception`."""


@contextmanager
def interrupting(steps, kind, *methods):
    """Let that many calls of a class's methods through, and make every later one raise."""
    calls = count()

    def guarded(method):
        def call(*arguments):
            if next(calls) >= steps:
                raise Interrupted
            return method(*arguments)

        return call

    with ExitStack() as patches:
        for name in methods:
            patches.enter_context(patch.object(kind, name, guarded(getattr(kind, name))))
        yield

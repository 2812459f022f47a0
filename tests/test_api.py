"""The examples in the manual and the docstrings. `tests/released` pins the public API."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import pytest

from tests.records import put, row


@pytest.mark.parametrize(
    "module",
    [
        "settings.loading",
        "game.actions",
        "game.board",
        "game.replies",
        "rewards.quotes",
        "ingestion.formats",
        "ingestion.windows",
    ],
)
def test_the_docstrings_examples(module):
    result = doctest.testmod(import_module(f"babylon_rl.{module}"))
    assert (result.failed, result.attempted > 0) == (0, True)


def test_the_manuals_example(tmp_path, capsys):
    page = (Path(__file__).parents[1] / "docs/library.md").read_text()
    put(tmp_path / "logs/t.json", row())
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {"__name__": "__main__"})
    assert capsys.readouterr().out == "1 accepted\nagent-0 7.5\n"

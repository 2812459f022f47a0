"""Data that a tiny model can learn in a few steps."""

from safetensors.torch import load_file

from babylon_rl.game.chat import Prompt
from babylon_rl.game.decision import Decision, Settlement, TradeState
from babylon_rl.settings import load_settings
from babylon_rl.training.samples import LoggedReply

UP, DOWN = Prompt("s", "up"), Prompt("s", "it fell")


def groups(count, advantage=1.0):
    right, wrong = [(UP, "buy"), (DOWN, "sell")], [(UP, "sell"), (DOWN, "buy")]
    return [
        [
            [LoggedReply(*one, advantage, f"right-{number}") for one in right],
            [LoggedReply(*one, -advantage, f"wrong-{number}") for one in wrong],
        ]
        for number in range(count)
    ]


def paid(reply, profit):
    return Decision(UP, reply, 1000, None, settlement=Settlement(TradeState.SETTLED, profit))


def settings(model, changes=None):
    quick = {
        "learning_rate": 0.01,
        "trajectories_per_step": 2,
        "max_passes": 1,
        "base_model": model,
    }
    dotted = {f"training.{name}": value for name, value in quick.items()}
    return load_settings(dotted | {"home": "."} | (changes or {}), ambient=False)


def distance(*folders):
    """The greatest difference between two jobs' adapters."""
    one, other = (load_file(folder / "adapter/adapter_model.safetensors") for folder in folders)
    assert one.keys() == other.keys()
    return max((one[name] - other[name]).abs().max().item() for name in one)

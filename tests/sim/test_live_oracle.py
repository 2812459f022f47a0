from babylon_rl.sim.live import oracle
from babylon_rl.sim.live.truth import share_of_oracle


def test_from_the_prompt_alone_it_earns_what_knowing_the_chances_does(compact):
    trades = [truth.trade_in(oracle.reply(truth.prompt.user)) for truth in compact.truths]
    assert share_of_oracle(compact.truths, trades) > 0.97

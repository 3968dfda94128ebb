import pytest

import fastforget as ff
from tests.measures import scores


@pytest.mark.parametrize("attack", ["backdoor", "blended"])
@pytest.mark.parametrize("with_suspects", [True, False])
def test_the_attack_fails_without_our_knowing_the_trigger(request, fashion, attack, with_suspects):
    model, trigger = request.getfixturevalue(attack)
    suspects = trigger(fashion.train.inputs[-50:]) if with_suspects else None
    result = ff.remove_trigger(model, fashion.calibration.inputs, suspects=suspects)
    before, after = (scores(m, fashion.test, trigger) for m in (model, result.model))
    assert before.attack > 90 and after.attack < 8
    assert after.clean > before.clean - 1.5
    assert result.report.verdict.startswith("not verified: without the trigger")


def test_suspects_must_be_many_enough_and_unlike_the_clean_data(backdoor, fashion):
    images = fashion.test.inputs
    with pytest.raises(ValueError, match="5 distinct examples"):
        ff.remove_trigger(
            backdoor.model, fashion.calibration, suspects=backdoor.trigger(images[:5])
        )
    with pytest.raises(ValueError, match="look like the clean data"):
        ff.remove_trigger(backdoor.model, fashion.calibration, suspects=images[:60])

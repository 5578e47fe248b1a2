import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stackbisect.observation import Verdict
from stackbisect.probes.gradient_average import expected_weights, judge_weights

RIGHT = [0.2, 0.36, 0.488, 0.5904]


def test_the_formula_gives_the_weights_worked_out_by_hand():
    assert expected_weights() == pytest.approx(RIGHT)


@pytest.mark.parametrize(
    ("by_rank", "summary"),
    [
        ([[0.4, 0.64, 0.784, 0.8704]] * 2, "2.0x too large on 2 ranks: summed, not averaged"),
        ([[0.4] * 4] * 2, "summed, not averaged, and updates stop after the first"),
        ([[0.2] * 4] * 2, "updates stop after the first on 2 ranks"),
        ([[0.1, 0.19, 0.271, 0.3439]] * 2, "2.0x too small on 2 ranks: divided twice"),
        ([[0.4, 0.64, 0.784, 0.8704]] * 3, "2 times the right size on 3 ranks"),
        ([[0.2, 0.36, 0.488, 0.6]] * 2, "later updates go wrong"),
        ([RIGHT, [0.2, 0.36, 0.488, 0.7]], "different weights"),
        ([RIGHT, [0.2, math.nan, math.nan, math.nan]], "NaN"),
        ([[0.0] * 4] * 2, "never changes"),
    ],
)
def test_each_kind_of_wrong_weights_is_named(by_rank, summary):
    observation = judge_weights(by_rank, "CPU")
    assert observation.verdict is Verdict.WRONG
    assert summary in observation.summary


@settings(derandomize=True, deadline=None)
@given(st.integers(2, 512))
def test_a_sum_is_one_fault_on_any_number_of_ranks(ranks):
    weights = [0.0]
    for _ in range(4):
        weights.append(weights[-1] - 0.1 * ranks * 2 * (weights[-1] - 1))
    assert judge_weights([weights[1:]] * ranks, "CPU").signature == "wrong: summed, not averaged"
    assert judge_weights([RIGHT] * ranks, "CPU").verdict is Verdict.PASS

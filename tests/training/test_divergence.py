"""The judge of trainings, on seeded simulations."""

import json
from dataclasses import asdict, replace

import pytest

from stackbisect.suite.divergence.reference import (
    Reference,
    UnfitError,
    make_reference,
    needs_a_repeat,
)
from stackbisect.suite.divergence.verdict import judge
from tests.training.simulation import BF16, FP32, Run, record

KINDS = [
    Run(seed=seed, eps=eps, adam=adam)
    for seed in range(8)
    for eps in (FP32, BF16)
    for adam in (False, True)
]


def reference_of(run):
    """A run with noise is rounded anew each time. The reference goes through JSON, as it may."""
    recordings = []
    while needs_a_repeat(recordings):
        recordings.append(record(replace(run, version=len(recordings) * bool(run.noise))))
    return Reference(**json.loads(json.dumps(asdict(make_reference("v1", recordings)))))


@pytest.fixture(scope="module")
def references():
    return {run: reference_of(run) for run in KINDS}


def test_other_rounding_names_and_shards_are_no_divergence(references):
    for run, reference in references.items():
        for version in (1, 2, 3):
            other = replace(run, version=version, prefix="net." * (version - 1), shards=version > 1)
            outcome = judge(reference, record(other))
            assert outcome.verdict == "pass", (other, outcome.summary)
            assert not outcome.caveat or (run.eps == BF16 and "in.bias, have" in outcome.caveat)


def test_adam_does_turn_rounding_into_whole_updates():
    one, other = (record(Run(version=it))["steps"][0]["update"]["1"][0]["values"] for it in (0, 1))
    assert max(abs(a - b) for a, b in zip(one, other, strict=True)) > 0.019


@pytest.mark.parametrize(
    ("fault", "pattern", "words"),
    [
        ({"scale": 0.25}, "gradients scaled by 0.25", "(1 / 4 accumulation steps)"),
        ({"scale": 2}, "gradients scaled by 2", "(the world size of 2)"),
        ({"scale": 8}, "gradients scaled by 8", "2 ranks x 4 steps"),
        ({"scale": -1}, "gradients scaled by -1", "every gradient and update is -"),
        ({"rate": 3}, "updates scaled by 3", "the gradients agree"),
        ({"frozen": "out.weight"}, "not updated", "not updated, unlike at v1, in out.weight"),
        ({"poisoned": "in.weight"}, "not finite", "the gradient of in.weight is not finite"),
        ({"reduced": False}, "ranks drift apart", "as their gradients differ, first in in.weight"),
        ({"data": 1}, "different data", "first in batch 1 on rank 0"),
    ],
)
def test_each_fault_is_named_with_its_step(references, fault, pattern, words):
    for run, reference in list(references.items())[:16]:
        start = 1 + run.seed % 2 * (not run.adam or "scale" not in fault)
        outcome = judge(reference, record(replace(run, version=1, start=start, **fault)))
        assert outcome.signature == f"wrong: the training diverges: {pattern}", run
        assert outcome.summary.startswith(f"from step {start}, ") and words in outcome.summary, run


@pytest.mark.parametrize("scale", [1 / 8, 1 / 16, 65536])
def test_a_factor_has_one_signature_however_it_is_rounded(references, scale):
    runs = (Run(scale=scale * it) for it in (0.995, 1, 1.005))
    assert len({judge(references[Run()], record(it)).signature for it in runs}) == 1


def test_master_weights_on_one_side_are_no_silent_pass():
    good, other = record(Run()), record(Run())
    for step in good["steps"]:
        step["master"] = step["update"]
        step["update"] = {at: [{**it[0], "eps": BF16}] for at, it in step["update"].items()}
    assert "Only one side has master weights" in judge(make_reference("v1", [good]), other).caveat


def test_other_initial_weights_are_named(references):
    outcome = judge(references[Run()], record(Run(initial=1, prefix="net.")))
    assert outcome.summary.startswith("the initial weights differ from those of v1, in 4 of 4")


def test_a_scale_that_adam_hides_is_found_in_the_gradients(references):
    hidden, shown = (
        judge(references[Run(adam=it)], record(Run(adam=it, scale=4))) for it in (True, False)
    )
    assert hidden.summary.endswith("the optimizer hides that from the updates")
    assert "every gradient and update is 4x that of v1" in shown.summary
    norms, updates, _, layers = hidden.evidence
    assert float(norms.rows[1][1]) == pytest.approx(4 * float(norms.rows[0][1]), rel=1e-3)
    assert float(updates.rows[1][1]) == pytest.approx(float(updates.rows[0][1]), rel=1e-3)
    assert layers.rows[3] == ("out.bias", "4", "300", "differs")
    assert layers.rows[1][::3] == ("in.bias", "near zero")


@pytest.mark.parametrize("fault", [{"scale": 1.001}, {"rate": 1.01}, {"decay": 0.1}])
def test_a_small_change_shows_in_fp32(references, fault):
    for run in (it for it in KINDS[:16] if it.eps == FP32):
        assert judge(references[run], record(replace(run, version=1, **fault))).verdict == "wrong"


def test_kinks_excuse_a_few_percent_only_while_the_loss_is_the_same():
    def verdict(kinks, loss):
        good, other = ({**record(Run(version=it, steps=1)), "kinks": kinks} for it in (0, 1))
        step = other["steps"][0]
        step["loss"] *= loss
        values = step["gradient"]["0"][0]["values"]
        values[::2] = [it * 1.05 for it in values[::2]]
        return judge(make_reference("v1", [good]), other).verdict

    assert [verdict(True, 1), verdict(False, 1), verdict(True, 1.001)] == ["pass", "wrong", "wrong"]


def test_lower_precision_than_the_good_sides_is_a_change(references):
    assert judge(references[Run()], record(Run(eps=BF16))).verdict == "wrong"


def test_noise_is_learnt_and_a_larger_fault_still_shows():
    for seed in range(4):
        noisy = Run(seed=seed, noise=0.004)
        reference = reference_of(noisy)
        for version in range(10, 16):
            assert judge(reference, record(replace(noisy, version=version))).verdict == "pass"
        assert "scaled by 2" in judge(reference, record(replace(noisy, scale=2))).signature


@pytest.mark.parametrize(
    ("run", "why"),
    [
        (Run(noise=0.5), "too noisy to judge: two of its runs are"),
        (Run(steps=0), "ends without an optimizer step"),
        (Run(scale=0), "no gradient and change no weight"),
        (Run(poisoned="in.bias"), "not finite in step 1"),
    ],
)
def test_an_unfit_good_side_gives_no_reference(run, why):
    with pytest.raises(UnfitError, match=why):
        reference_of(run)


def test_a_pass_says_what_it_leaves_out():
    short = judge(reference_of(Run(steps=2)), record(Run(steps=2)))
    assert (short.verdict, short.caveat) == ("pass", "The script ends after step 2.")
    spoilt = judge(reference_of(Run(start=4, poisoned="in.bias")), record(Run()))
    assert spoilt.summary.endswith("for 3 steps") and "not finite in step 4" in spoilt.caveat


def test_what_could_not_be_read_is_no_silent_pass(references):
    other = record(Run())
    for kind, verdict in (("gradient", "pass"), ("update", "not-run")):
        for step in other["steps"]:
            step[kind] = {}
        outcome = judge(references[Run()], other)
        assert outcome.verdict == verdict and (verdict != "pass" or "Only the" in outcome.caveat)


def test_clipping_is_undone_before_a_factor_is_named(references):
    clipped = record(Run(scale=1.5))
    clipped["steps"][0]["clipped"] = [[8, 3]]
    summary = judge(references[Run()], clipped).summary
    assert summary.endswith("is 4x that of v1 (4 accumulation steps) before clipping")


def test_a_side_that_stops_early_or_has_another_model_never_passes(references):
    for steps in (0, 3):
        assert judge(references[Run()], record(Run(steps=steps))).signature.endswith("fewer steps")
    assert judge(reference_of(Run(steps=3)), record(Run())).signature.endswith("more steps")
    other = record(Run())
    other["tensors"][0]["size"] += 1
    assert judge(references[Run()], other).verdict == "not-run"


def test_frozen_weights_that_line_up_make_no_pass():
    good, other = record(Run()), record(Run())
    still = {"values": [0.0] * 8, "weights": [1.0] * 8, "eps": FP32}
    for side in (good, other):
        side["tensors"].append({"name": "base", "size": 10**6, "initial": [still]})
        for step in side["steps"]:
            step["update"]["4"] = [still]
    for adapter in other["tensors"][:4]:
        adapter["size"] += 1
    assert judge(make_reference("v1", [good]), other).verdict == "not-run"


def test_a_pass_in_bf16_names_the_gradients_that_it_cannot_judge(references):
    outcome = judge(references[Run(eps=BF16)], record(Run(eps=BF16, version=1)))
    assert "such as in.bias, have gradients too small to judge" in outcome.caveat


def test_a_ratio_that_is_only_close_to_the_world_size_is_not_put_down_to_it(references):
    turned = record(Run(scale=0.444))
    for copies in turned["steps"][0]["gradient"].values():
        for copy in copies:
            copy["values"].reverse()
    summary = judge(references[Run()], turned).summary
    assert "norm is 0.444x that of v1; their direction differs too" in summary

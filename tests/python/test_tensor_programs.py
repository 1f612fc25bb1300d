"""A short run of the generator of tensor programs."""

import pytest

from compare_tensor_programs import AGREED, compare_range


def test_every_form_agrees_with_eager():
    faults = []
    counts = compare_range(0, 60, faults.append)
    assert not faults, faults[0]
    assert len(counts) == 9
    for form, outcomes in counts.items():
        assert outcomes[AGREED] > 120, (form, outcomes)
    assert counts["lower"]["planned"] > 40
    assert counts["compile"]["planned"] > 30


@pytest.mark.parametrize(
    "seed",
    [
        205,
        786,
        787,
        1003,
        1029,
        1354,
        1654,
        3428,
        3799,
        4704,
        6260,
        7444,
        7525,
        8261,
        8292,
        8312,
        8460,
    ],
)
def test_a_program_that_few_are_like(seed):
    faults = []
    compare_range(seed, 1, faults.append)
    assert not faults, faults[0]

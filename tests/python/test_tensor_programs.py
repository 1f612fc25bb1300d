"""A short run of the generator of tensor programs."""

from compare_tensor_programs import AGREED, compare_range


def test_every_form_agrees_with_eager():
    faults = []
    counts = compare_range(0, 60, faults.append)
    assert not faults, faults[0]
    assert len(counts) == 8
    for form, outcomes in counts.items():
        assert outcomes[AGREED] > 120, (form, outcomes)
    assert counts["lower"]["planned"] > 40

"""A short run of the program generator."""

from random_programs import check


def test_random_programs_agree_with_eager_and_most_are_captured():
    captured, fused = zip(*map(check, range(200)), strict=True)
    assert sum(captured) > 0.7 * len(captured)
    assert sum(fused) > 10

"""A short run of the program generator."""

from random_programs import check


def test_random_programs_agree_with_eager_and_most_are_captured():
    captured = [check(seed) for seed in range(200)]
    assert sum(captured) > 0.7 * len(captured)

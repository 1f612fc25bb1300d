"""A few of the architectures of benchmarks/survey.py, and that runner's own judgement."""

import os
import random
import signal

import pytest
import torch

import architectures
import survey

SAMPLE = random.Random(0).sample(sorted(architectures.BUILDERS), 6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*SAMPLE, "BigBirdModel", "XLMModel", "convit_tiny"])
@torch.no_grad()
def test_architecture_is_right_in_every_form(name):
    trials = survey.eager_trials(architectures.build(name))
    for check in survey.OURS:
        outcome = survey.outcome_of(check, architectures.build(name), trials)
        assert outcome.kind in ("right", "breaks", "narrow"), (check, outcome.detail)


@torch.no_grad()
def test_runner_notices_one_wrong_bias():
    case = architectures.build("ElectraModel")
    trials = survey.eager_trials(case)
    case.module.encoder.layer[0].attention.self.query.bias.zero_()
    assert {survey.outcome_of(check, case, trials).kind for check in survey.OURS} == {"wrong"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_runner_survives_a_crash():
    assert survey.isolated(lambda: 3) == 3
    with pytest.raises(ChildProcessError, match="Killed"):
        survey.isolated(lambda: os.kill(os.getpid(), signal.SIGKILL))

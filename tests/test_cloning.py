"""Copies are those of `copy.deepcopy`, and a move is skipped only if it would change nothing."""

import copy
from collections import defaultdict

import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import nn
from torch.testing import assert_close

from gpml_ovc.ovc.cloning import clone, move


class Tangled(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel, self.lstm = ScaleKernel(RBFKernel()), nn.LSTM(2, 2)
        self.aliases = [self.kernel.raw_outputscale, (self.lstm, [])]
        self.aliases.append(self.aliases)
        self._priors, self._constraints, self.cache = torch.ones(2), defaultdict(list), "full"
        self.kernel.raw_outputscale.requires_grad_(False)

    def __getstate__(self):
        return {**vars(self), "cache": None}


@pytest.mark.parametrize("duplicate", [clone, copy.deepcopy])
def test_a_copy_keeps_its_own_sharing_and_shares_nothing_with_the_original(duplicate):
    original = Tangled()
    twin = duplicate(original)
    assert_close(twin.state_dict(), original.state_dict())
    for ours, theirs in zip(twin.parameters(), original.parameters(), strict=True):
        assert ours.data_ptr() != theirs.data_ptr()
        assert (type(ours), ours.requires_grad) == (nn.Parameter, theirs.requires_grad)
    for ours, theirs in zip(twin.modules(), original.modules(), strict=True):
        for name, table in vars(theirs).items():
            if isinstance(table, dict | set | list):
                assert vars(ours)[name] is not table
                assert type(vars(ours)[name]) is type(table)
    scale, (lstm, entries), aliases = twin.aliases
    assert scale is twin.kernel.raw_outputscale
    assert lstm is twin.lstm
    assert lstm._flat_weights[0] is lstm.weight_ih_l0
    assert aliases is twin.aliases
    assert entries is not original.aliases[1][1]
    assert (twin.cache, twin._constraints.default_factory) == (None, list)


def test_a_stand_in_takes_every_place_of_its_part():
    original, other = Tangled(), nn.Identity()
    twin = clone(original, [(original.lstm, other)])
    assert twin.lstm is twin.aliases[1][0] is other


def test_a_move_reaches_buffers_and_tensors_that_a_module_moves_itself():
    kernel, likelihood = RBFKernel().float(), FixedNoiseGaussianLikelihood(torch.ones(2))
    kernel.raw_lengthscale_constraint.double()
    for module in (kernel, likelihood):
        move(module, torch.empty(0, dtype=torch.float32))
    assert kernel.raw_lengthscale_constraint.lower_bound.dtype == torch.float32
    assert likelihood.noise.dtype == torch.float32

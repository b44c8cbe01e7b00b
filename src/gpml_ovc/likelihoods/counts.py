"""Likelihoods for counts.

`row_arguments` names the keywords of `forward` that may differ by row, with their defaults. Models
take them as keywords too, wherever they take targets.
"""

from typing import Any

import torch
from gpytorch.likelihoods import _OneDimensionalLikelihood
from torch import Tensor
from torch.distributions import Binomial, Poisson


class BinomialLikelihood(_OneDimensionalLikelihood):
    """y successes in a number of trials, each with probability sigmoid(f).

    Args:
        trials: The number of trials of a row that is given no `trials=` of its own. If None, each
            row needs its own, and future rows are expected to have the median of those seen.
    """

    def __init__(self, trials: int | None = None) -> None:
        super().__init__()
        self.row_arguments = {"trials": trials}

    def forward(self, function_samples: Tensor, *_: Any, trials: Any = None, **__: Any) -> Binomial:
        trials = self.row_arguments["trials"] if trials is None else trials
        if trials is None:
            raise ValueError("Expected trials=, as this BinomialLikelihood has no default number.")
        count = torch.as_tensor(
            trials, dtype=function_samples.dtype, device=function_samples.device
        )
        return Binomial(count, logits=function_samples, validate_args=False)


class LogPoissonLikelihood(_OneDimensionalLikelihood):
    """y ~ Poisson(exposure * exp(f)). GPyTorch's `PoissonLikelihood` has a softplus link."""

    def __init__(self) -> None:
        super().__init__()
        self.row_arguments = {"exposure": 1.0}

    def forward(self, function_samples: Tensor, *_: Any, exposure: Any = 1.0, **__: Any) -> Poisson:
        rate = exposure * function_samples.exp()
        # A row with no exposure says nothing about f, so its gradient is zero.
        return Poisson(rate.where(rate != 0, 0.0), validate_args=False)

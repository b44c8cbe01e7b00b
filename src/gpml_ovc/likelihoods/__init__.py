"""Likelihoods that GPyTorch lacks. They work in any GPyTorch model."""

from .counts import BinomialLikelihood, LogPoissonLikelihood
from .pairwise import PairwiseLikelihood

__all__ = ["BinomialLikelihood", "LogPoissonLikelihood", "PairwiseLikelihood"]

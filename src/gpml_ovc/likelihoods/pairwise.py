"""The likelihood of preferences."""

from gpytorch.likelihoods import BernoulliLikelihood


class PairwiseLikelihood(BernoulliLikelihood):
    """a is preferred to b with probability Φ((f(a) - f(b)) / √2), as in BoTorch's `PairwiseGP`.

    An `OnlineVariationalGP` with this likelihood takes `n x d` items and `k x 2` integer targets:
    the row numbers of each comparison's winner and loser. It evaluates this Bernoulli likelihood
    on (f(a) - f(b)) / √2.
    """

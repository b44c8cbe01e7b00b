"""Write your own likelihood: returns whose spread, rather than their mean, is a GP.

This is Gaussian copula process volatility (Wilson and Ghahramani, 2010). A likelihood needs only a
`forward` from values of f to a torch distribution; its derivatives come from autograd.
"""

import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.likelihoods import _OneDimensionalLikelihood
from torch.nn.functional import softplus

from gpml_ovc import OnlineVariationalGP


class VolatilityLikelihood(_OneDimensionalLikelihood):
    """y ~ N(0, g(f)²), where g(f) = Σ a softplus(b f + c) is learnt."""

    def __init__(self, terms=5):
        super().__init__()
        for name, constraint, start in (
            ("a", Positive(), torch.full((terms,), -2.5)),
            ("b", Interval(0, 3), torch.linspace(-1.5, 0, terms)),
            ("c", Interval(-3, 3), torch.linspace(-0.5, 0.5, terms)),
        ):
            self.register_parameter(f"raw_{name}", torch.nn.Parameter(start))
            self.register_constraint(f"raw_{name}", constraint)

    def volatility(self, f):
        a = self.raw_a_constraint.transform(self.raw_a)
        b = self.raw_b_constraint.transform(self.raw_b)
        c = self.raw_c_constraint.transform(self.raw_c)
        return 1e-6 + softplus(b * f.unsqueeze(-1) + c) @ a

    def forward(self, function_samples, *args, **kwargs):
        return torch.distributions.Normal(0.0, self.volatility(function_samples))


def sabr(steps=399):
    """Times, scaled returns and the true volatility of a simulated SABR price."""
    shocks = torch.randn(2, steps, dtype=torch.float64)
    correlated = -0.2 * shocks[0] + 0.96**0.5 * shocks[1]
    growth = torch.cat([shocks.new_ones(1), 1 + 1.25 * correlated[:-1] / 20])
    volatility = 0.2 * growth.cumprod(0)
    return (
        torch.arange(steps, dtype=torch.float64).unsqueeze(-1),
        volatility * shocks[0],
        volatility,
    )


def error(gp, times, truth):
    estimate = gp.likelihood.volatility(gp.posterior(times).mean.squeeze(-1))
    return (estimate - truth).square().mean().sqrt().item()


if __name__ == "__main__":
    torch.manual_seed(0)
    times, returns, truth = sabr()
    gp = OnlineVariationalGP(times[:250], returns[:250], likelihood=VolatilityLikelihood()).fit()
    print(f"RMSE of the last 149 volatilities, unseen: {error(gp, times[250:], truth[250:]):.4f}")
    gp.update(times[250:], returns[250:])
    print(f"After absorbing their returns: {error(gp, times[250:], truth[250:]):.4f}")

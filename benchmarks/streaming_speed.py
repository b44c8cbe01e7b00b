"""Predict, then absorb, one row at a time, against GPyTorch's `get_fantasy_model`."""

import copy

import gpytorch
import torch
from botorch.models import SingleTaskGP

from gpml_ovc import OnlineVariationalGP, OVCVariationalStrategy

from .common import options, show, synthetic, timed


class SparseGP(gpytorch.models.ApproximateGP):
    def __init__(self, exact, inducing_points):
        super().__init__(OVCVariationalStrategy(self, inducing_points))
        for name in ("mean_module", "covar_module", "likelihood"):
            setattr(self, name, copy.deepcopy(getattr(exact, name)))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def absorb_by_fantasy(model, x, y):
    return model.get_fantasy_model(x, y[:, 0])


def absorb_by_strategy(model, x, y):
    model.variational_strategy.update(x, y)
    return model


@torch.no_grad()
def run(model, predict, absorb, x, y):
    for row, target in zip(x.split(1), y.split(1), strict=True):
        prediction = predict(model, row)
        _ = prediction.mean, prediction.variance
        model = absorb(model, row, target)


def main():
    args = options(__doc__)
    size, steps = (16, 70) if args.quick else (256, 500)
    x, y = synthetic(size + steps, 6, args.device)
    exact = SingleTaskGP(x[:size], y[:size], outcome_transform=None).eval()
    strategy = absorb_by_strategy(SparseGP(exact, x[:size]).eval(), x[:size], y[:size])
    model = OnlineVariationalGP
    moving, fixed = (
        model.from_model(exact, inducing_points=size, move_inducing_points=move)
        for move in (True, False)
    )
    methods = {
        "GPyTorch": (exact, SingleTaskGP.__call__, absorb_by_fantasy),
        "OnlineVariationalGP": (moving, model.posterior, model.update),
        "the same, points fixed": (fixed, model.posterior, model.update),
        "OVCVariationalStrategy": (strategy, SparseGP.__call__, absorb_by_strategy),
    }
    ms = {
        name: 1e3 / steps * timed(lambda method=method: run(*method, x[size:], y[size:]))[0]
        for name, method in methods.items()
    }
    rows = [{"method": k, "ms a row": v, "speed-up": ms["GPyTorch"] / v} for k, v in ms.items()]
    replaced = (torch.cdist(moving.inducing_points, x[:size]).amin(-1) > 1e-6).sum()
    show(f"M = {size}, {steps} rows, {replaced} inducing points replaced", rows)


if __name__ == "__main__":
    main()

"""Mapping malaria incidence: choose six cells a round, to cut the variance over the test cells."""

from functools import partial

import torch
from botorch.acquisition import qNegIntegratedPosteriorVariance
from botorch.models import SingleTaskGP
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.priors import GammaPrior

from gpml_ovc import qOnlineIntegratedVariance

from .common import read_csv, synthetic
from .loops import Learner, Refitter, compare, decide, loop_options, unit_cube

STARTS, Q = 10, 6
HALF_WINDOW = 100 / 24  # degrees: 200 cells across


def cells(args):
    """Positions on the unit square, incidences and their noise variances, shuffled."""
    if args.quick:
        x, y = synthetic(200, 2, args.device)
        return x, y, torch.full_like(y, 0.01)
    frame = read_csv(args, "malaria/pf_incidence_2017").dropna()
    values = torch.tensor(frame.to_numpy(), device=args.device)
    offsets = values[:, :2] - values[:, :2].median(0).values
    order = (offsets.abs() < HALF_WINDOW).all(-1).nonzero()[:, 0]
    order = order[torch.randperm(len(order))]
    deviation = values[order, 3:] / (2 * 1.96)
    return offsets[order] / (2 * HALF_WINDOW) + 0.5, values[order, 2:3], deviation.square() + 1e-6


def rough_exact_gp(x, y, noise):
    """With the kernel and priors of the OVC paper."""
    matern = MaternKernel(nu=0.5, ard_num_dims=2, lengthscale_prior=GammaPrior(3.0, 6.0))
    kernel = ScaleKernel(matern, outputscale_prior=GammaPrior(2.0, 0.15))
    return SingleTaskGP(x, y, noise, covar_module=kernel)


def loop(is_ours, acquisition, args, clock):
    rounds, raw, steps = (2, 4, 2) if args.quick else (args.rounds, 64, 30)
    x, y, noise = cells(args)
    test, pool = torch.arange(len(x), device=args.device).tensor_split([len(x) // 4])
    side, bounds = Learner() if is_ours else Refitter(rough_exact_gp), unit_cube(2, args.device)
    chosen = pool[:STARTS]
    for step in range(rounds + 1):
        pool = pool[~torch.isin(pool, chosen)]
        with clock:
            gp = side.observe(x[chosen], y[chosen], noise[chosen])
        if step % 5 == 0 or step == rounds:
            with torch.no_grad():
                mean = torch.cat([gp.posterior(part).mean for part in x[test].split(500)])
            yield STARTS + Q * step, (mean - y[test]).square().mean().sqrt()
        if step == rounds or acquisition is None:
            chosen = pool[:Q]
            continue
        with clock:
            function = acquisition(gp, x[test[: args.points]])
            new = decide(function, bounds, Q, 4, raw, steps)
        chosen = pool[torch.cdist(new, x[pool]).argmin(-1).unique()]


def main():
    args = loop_options(
        __doc__,
        seeds=4,
        rounds=(40, "of six cells"),
        points=(500, "test cells over which the variance is averaged"),
    )
    methods = {
        "ours": partial(loop, True, qOnlineIntegratedVariance),
        "exact, qNIPV": partial(loop, False, qNegIntegratedPosteriorVariance),
        "random": partial(loop, True, None),
    }
    compare("Malaria", "test RMSE", methods, args)


if __name__ == "__main__":
    main()

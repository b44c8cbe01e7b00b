"""Tuning XGBoost on one task, with and without the runs on nine others.

Seed s leaves out task s mod 10, and each round picks one of that task's 5,000 configurations. The
regret is (best error so far - the task's best) / (the task's median - its best).

Both GPs choose by log EI from the fourth evaluation. Before that they take the same random
configurations, except that GPML's first is the one that it expects to be best.
"""

from functools import partial

import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement
from botorch.models import SingleTaskGP
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import nn

from gpml_ovc import GPML

from .common import read_csv, show
from .loops import compare, loop_options

RANDOM_STARTS = 3


def read_tasks(args):
    """Each task's configurations, in the unit cube, and its errors."""
    device = args.device
    if args.quick:
        generator = torch.Generator().manual_seed(0)
        x, shift = torch.rand(3, 120, 2, generator=generator), torch.arange(3.0)[:, None]
        errors = shift + ((x - 0.3).square().sum(-1) * (5 + shift)).exp()
        return list(zip(x.to(device), errors.to(device), strict=True))
    frame = read_csv(args, "hpo_xgboost/xgboost")
    inputs = frame.filter(like="hp_")
    frame[inputs.columns] = (inputs - inputs.min()) / (inputs.max() - inputs.min())
    return [
        tuple(
            torch.tensor(part.to_numpy(float), device=device)
            for part in (runs[inputs.columns], runs.metric_error)
        )
        for _, runs in frame.groupby("task")
    ]


def normal_scores(y):
    """The standard normal quantiles of the values' ranks. Ties share their mean rank."""
    ordered = y.sort().values
    ranks = torch.searchsorted(ordered, y) + torch.searchsorted(ordered, y, right=True)
    return torch.special.ndtri(ranks.to(y) / (2 * len(y)))


def as_given(y):
    return y


def log_expected_improvement(model, y, pool):
    return LogExpectedImprovement(model, y.max())(pool.unsqueeze(-2))


def from_past_tasks(past, pool, args, transform=normal_scores, sign=1):
    tasks = [(x, sign * transform(y)) for x, y in past]
    learner = GPML().fit(tasks, steps=2 if args.quick else args.steps, lr=0.01, progress=False)

    def rate(x, y):
        if 0 < len(y) < RANDOM_STARTS:
            return None
        gp = learner.adapt(x, y := transform(y))
        return log_expected_improvement(gp, y, pool) if len(y) else gp.posterior(pool).mean[:, 0]

    return rate


def cold_start(past, pool, args, transform=normal_scores):
    def rate(x, y):
        if len(y) < RANDOM_STARTS:
            return None
        gp = SingleTaskGP(x, (y := transform(y)).unsqueeze(-1))
        with torch.enable_grad():
            fit_gpytorch_mll(ExactMarginalLogLikelihood(gp.likelihood, gp))
        return log_expected_improvement(gp, y, pool)

    return rate


@torch.enable_grad()
def fixed_ranking(past, pool, args):
    """A network's prediction of the mean normal score."""
    x, y = torch.cat([x for x, _ in past]), torch.cat([normal_scores(y) for _, y in past])
    layers = nn.Linear(x.shape[1], 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 1)
    network, steps = nn.Sequential(*layers).to(x), 2 if args.quick else args.steps
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    for step in range(steps):
        rows = torch.randint(len(x), (256,)).to(x.device)
        optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
        optimiser.zero_grad()
        (network(4 * x[rows] - 2)[:, 0] - y[rows]).square().mean().backward()
        optimiser.step()
    ratings = network(4 * pool - 2)[:, 0].detach()
    return lambda x, y: ratings


def at_random(past, pool, args):
    return lambda x, y: None


@torch.no_grad()
def search(prepare, args, clock, **settings):
    """`prepare` returns a function from the runs so far to the pool's ratings, or None for any."""
    tables = read_tasks(args)
    left_out = torch.initial_seed() % len(tables)
    pool, errors = tables[left_out]
    past = [(x, -error) for i, (x, error) in enumerate(tables) if i != left_out]
    shuffled = torch.rand(len(pool)).to(pool)
    with clock:
        rate = prepare(past, pool, args, **settings)
    chosen = pool.new_empty(0, dtype=torch.long)
    for count in range(1, 1 + (5 if args.quick else args.evaluations)):
        with clock:
            ratings = rate(pool[chosen], -errors[chosen])
            ratings = (shuffled if ratings is None else ratings).index_fill(0, chosen, -torch.inf)
            chosen = torch.cat([chosen, ratings.argmax()[None]])
        if count > RANDOM_STARTS:  # the first regrets would swamp the plot
            yield count, (errors[chosen].min() - errors.min()) / (errors.median() - errors.min())


METHODS = {
    "GPML": partial(search, from_past_tasks),
    "GPML, raw errors": partial(search, from_past_tasks, transform=as_given),
    "GPML, misleading past": partial(search, from_past_tasks, sign=-1),
    "Cold start": partial(search, cold_start),
    "Cold start, raw errors": partial(search, cold_start, transform=as_given),
    "Fixed ranking": partial(search, fixed_ranking),
    "Random": partial(search, at_random),
}


def main():
    args = loop_options(
        __doc__,
        seeds=30,
        evaluations=(30, "per run"),
        steps=(800, "of training on the past tasks"),
    )
    traces = compare("XGBoost tuning", "regret", METHODS, args)
    along = traces[traces.evaluations.isin((5, 10, 20, 30))]
    table = along.groupby(["method", "evaluations"], sort=False).score.agg(["mean", "sem"])
    cells = table.apply(lambda row: "{:.3f} ± {:.3f}".format(*row), axis=1).unstack(sort=False)
    show("Regret by the number of evaluations", cells.reset_index())


if __name__ == "__main__":
    main()

"""Every feature beside its peer and its floor, with one thing varied at a time.

A feature maps a setup and a number of rows to three functions: ours, the peer's and the floor's.
Either of the last two may be None.
"""

import math
import re
from copy import deepcopy
from functools import partial
from itertools import cycle

import pandas as pd
import torch
from botorch import acquisition as stock
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.fit import fit_gpytorch_mll
from botorch.generation import MaxPosteriorSampling
from botorch.models import SingleTaskGP
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from gpytorch.variational import VariationalStrategy

import gpml_ovc as ovc

from .common import Clock, options, show
from .sweep_setups import LIKELIHOODS, Setup

RESTARTS, Q, FANTASIES = 10, 4, 64


def marginals(model, x):
    with torch.no_grad():
        posteriors = [model.posterior(x)] if len(x) < 5000 or hasattr(model, "summary") else None
        posteriors = posteriors or map(model.posterior, x.split(1000))  # else it runs out of memory
        return [(posterior.mean, posterior.variance) for posterior in posteriors]


def gradient(function, X):
    return lambda: torch.autograd.grad(function(X).sum(), X)


def each_output(s, function):
    return lambda: [function() for _ in range(s.outputs)]


def both(s, make):
    """`make` applied to our model and to the exact GP, if there is one."""
    return make(s.ours), s.exact and make(s.exact)


def total(s):
    weights = torch.ones(s.outputs, device=s.device, dtype=s.dtype)
    return {"posterior_transform": ScalarizedPosteriorTransform(weights)} if s.outputs > 1 else {}


def construct(s, rows):
    x, y = s.data(s.size)
    peer = s.exact and (lambda: marginals(SingleTaskGP(x, y, **s.options()), x[:1]))
    return lambda: marginals(s.build(x, y), x[:1]), peer, each_output(s, s.bare.factor)


def fit(s, rows):
    x, y = s.data(s.size)

    def peer():
        model = SingleTaskGP(x, y, **s.options())
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))

    return lambda: s.build(x, y).fit(progress=False), s.exact and peer, None


def predict(s, rows):
    x = s.inputs(rows)
    return *both(s, lambda m: lambda: marginals(m, x)), each_output(s, lambda: s.bare.marginals(x))


def sample(s, rows, batches=RESTARTS):
    x, sampler = s.inputs(batches, rows), SobolQMCNormalSampler(torch.Size([128]))
    draws = torch.randn(rows, 128, device=s.device)
    floor = each_output(s, lambda: s.bare.joint(x)[2] @ draws)
    return *both(s, lambda m: torch.no_grad()(lambda: sampler(m.posterior(x)))), floor


def sample_one_set(s, rows):
    return sample(s, rows, batches=1)


def condition(s, rows):
    x, y = s.data(rows)
    marginals(s.exact or s.ours, x[:1])
    functions = both(s, lambda m: lambda: marginals(m.condition_on_observations(x, y), x[:1]))
    floor = each_output(s, lambda: (s.bare.sites(s.bare.joint(x)[2]), s.bare.marginals(x[:1])))
    return *functions, floor


def stream_of(s, rows):
    """Fresh batches, and how many of them it takes for every periodic cost to come round."""
    calls = math.ceil(max(s.size * (2 if rows > 1 else 0.25), 256) / rows)
    return cycle([s.data(rows) for _ in range(min(20 * calls, 400_000 // rows))]), calls


def update(s, rows):
    (batches, calls), gp = stream_of(s, rows), deepcopy(s.ours)
    ours = lambda: gp.update(*next(batches))  # noqa: E731
    ours.calls, (x, y) = calls, s.data(rows)
    marginals(s.exact or s.ours, x[:1])
    peer = torch.no_grad()(lambda: s.exact.condition_on_observations(x, y))
    return ours, s.exact and rows <= 1000 and peer, each_output(s, lambda: s.bare.absorb(x))


def update_and_predict(s, rows):
    """`update` leaves a little of its work to the next prediction."""
    (batches, calls), gp, x = stream_of(s, rows), deepcopy(s.ours), s.inputs(rows)
    ours = lambda: marginals(gp.update(*next(batches)), x[:1])  # noqa: E731
    ours.calls, floor = calls, lambda: (s.bare.absorb(x), s.bare.marginals(x[:1]))
    return ours, condition(s, rows)[1], each_output(s, floor)


def remove(s, rows):
    """Absorb rows and take them back. Beyond the newest, that absorbs all rows held afresh."""
    gp = deepcopy(s.ours)
    batches = cycle([s.data(rows) for _ in range(8)])

    def ours():
        x, y = next(batches)
        gp.update(x, y).remove(x, y)

    return ours, None, None


def save_and_load(s, rows):
    """Into a new model. The peer's state has no data, so it is built on its rows."""
    x, y = s.data(s.size)

    def copy(model, fresh):
        fresh.load_state_dict(model.state_dict())
        return marginals(fresh, x[:1])

    ours = lambda: copy(s.ours, s.build(x[:0], y[:0]))  # noqa: E731
    return ours, lambda: copy(s.exact, SingleTaskGP(x, y)), s.bare.factor


def small_stream(s, rows):
    """From 20 rows, predict and then absorb one row at a time."""
    small, (x, y) = Setup(s.device, size=20), Setup(s.device).data(20 + rows)

    def run(model, absorb):
        for row, target in zip(x[20:].split(1), y[20:].split(1), strict=True):
            marginals(model, row)
            model = absorb(model, row, target)

    return (
        lambda: run(small.build(x[:20], y[:20]), ovc.OnlineVariationalGP.update),
        lambda: run(SingleTaskGP(x[:20], y[:20]), SingleTaskGP.condition_on_observations),
        None,
    )


def knowledge_gradient(s, rows):
    X = s.inputs(RESTARTS, Q + FANTASIES).requires_grad_()

    def floor(X):
        cross = s.bare.cross(X[:, Q:])
        return cross @ s.bare.weights + s.bare.slopes(X[:, :Q], X[:, Q:], cross).sum(-2)

    is_small = s.exact and s.size**2 * s.outputs <= 2**14  # see the benchmark of KG for the rest
    peer = is_small and gradient(stock.qKnowledgeGradient(s.exact, FANTASIES, **total(s)), X)
    ours = gradient(ovc.qOnlineKnowledgeGradient(s.ours, FANTASIES, **total(s)), X)
    return ours, peer, each_output(s, gradient(floor, X))


def two_steps(s, rows):
    X = s.inputs(RESTARTS, 1 + 10 + 50).requires_grad_()

    def floor(X):
        crosses = s.bare.cross(X[:, 11:])
        return crosses @ s.bare.weights + s.bare.slopes(X[:, :11], X[:, 11:], crosses).sum(-2)

    peer = s.exact and s.size <= 128 and stock.qMultiStepLookahead(s.exact, [1, 1], [10, 5])
    ours = ovc.qOnlineLookahead(s.ours)
    return gradient(ours, X), peer and gradient(peer, X), gradient(floor, X)


def log_ei(s, rows):
    X, draws = s.inputs(RESTARTS, Q).requires_grad_(), torch.randn(Q, 512, device=s.device)
    functions = both(s, lambda m: gradient(stock.qLogExpectedImprovement(m, 1.0, **total(s)), X))
    floor = gradient(lambda X: (s.bare.joint(X)[2] @ draws).logsumexp(-2).logsumexp(-1), X)
    return *functions, each_output(s, floor)


def noisy_ei(s, rows):
    X, baseline = s.inputs(RESTARTS, Q).requires_grad_(), s.inputs(rows)
    options = {"prune_baseline": False, **total(s)}
    functions = both(
        s, lambda m: gradient(stock.qLogNoisyExpectedImprovement(m, baseline, **options), X)
    )
    cross, draws = s.bare.cross(baseline), torch.randn(rows, 512, device=s.device)
    lower = s.bare.joint(baseline)[2]

    def floor(X):
        slopes = s.bare.slopes(X, baseline, cross).flatten(0, 1)
        samples = torch.linalg.solve_triangular(lower, slopes.mT, upper=False).mT @ draws
        return samples.view(RESTARTS, Q, -1).logsumexp(-2).logsumexp(-1)

    return *functions, each_output(s, gradient(floor, X))


def paths(s, rows):
    """16 functions, drawn beforehand from 1,024 random features, at some points."""
    x, size = s.inputs(rows), torch.Size([16])
    frequencies, weights = s.inputs(512).double(), torch.randn(1024 + s.size, 16, device=s.device)

    def floor():
        for chunk in x.double().split(256):
            angles = chunk @ frequencies.mT
            torch.cat([angles.sin(), angles.cos(), s.bare.cross(chunk)], dim=-1) @ weights

    return *both(s, lambda m: torch.no_grad()(partial(draw_matheron_paths(m, size), x))), floor


def integrated_variance(s, rows):
    X, pool = s.inputs(RESTARTS, Q).requires_grad_(), s.inputs(rows)
    cross, is_small = s.bare.cross(pool), s.exact and s.size * rows <= 2**18
    peer = is_small and gradient(stock.qNegIntegratedPosteriorVariance(s.exact, pool), X)
    floor = gradient(lambda X: s.bare.slopes(X, pool, cross).square(), X)
    return gradient(ovc.qOnlineIntegratedVariance(s.ours, pool), X), peer, floor


def pool_floor(s, pool, passes):
    """All posterior covariances within the pool, and `passes` exponentials of each."""

    def floor():
        cross, own = s.bare.cross(pool), s.bare.embed(pool)
        solved = cross @ s.bare.precision
        for a, b in zip(own.split(256), solved.split(256), strict=True):
            covariance = s.bare.kernel(a, own).addmm_(b, cross.mT, alpha=-1)
            sum(covariance.exp().sum(-1) for _ in range(passes))

    return floor


def level_sets(s, rows):
    pool = s.inputs(rows)
    ours = lambda: ovc.LevelSetLookahead(s.ours, pool, 0.0).evaluate_pool()  # noqa: E731
    return ours, None, pool_floor(s, pool, 5)


def pool_kg(s, rows):
    pool, function = s.inputs(rows), ovc.qOnlineKnowledgeGradient(s.ours)
    floor = pool_floor(s, torch.cat([pool, s.inputs(s.size)]), 1)
    return lambda: function.evaluate_pool(pool), None, floor


def thompson(s, rows):
    x = s.inputs(rows)

    def floor():
        cross, (_, solved, lower) = s.bare.cross(x), s.bare.joint(x[:512])
        across = s.bare.kernel(s.bare.embed(x), s.bare.embed(x[:512])) - cross @ solved.mT
        variance = torch.linalg.vecdot(cross @ s.bare.precision, cross)
        return variance, torch.linalg.solve_triangular(lower, across.mT, upper=False)

    peer = (
        s.exact and rows <= 5000 and torch.no_grad()(lambda: MaxPosteriorSampling(s.exact)(x, 10))
    )
    return lambda: ovc.LookaheadThompsonSampling(s.ours, depth=0)(x, 10), peer, floor


def both_strategies(s, make):
    return (make(s.variational(kind)) for kind in (ovc.OVCVariationalStrategy, VariationalStrategy))


def strategy_predict(s, rows):
    x = s.inputs(rows)
    functions = both_strategies(s, lambda m: torch.no_grad()(lambda: m(x).variance))
    return *functions, lambda: s.bare.marginals(x)


def strategy_train(s, rows):
    x, y = s.data(rows)

    def step(model):
        elbo = VariationalELBO(model.likelihood, model.train(), rows)
        return lambda: elbo(model(x), y[:, 0]).backward()

    return *both_strategies(s, step), None


def strategy_fantasy(s, rows):
    x, y = s.data(rows)

    def fantasy(model):
        return torch.no_grad()(lambda: model.get_fantasy_model(x, y[:, 0])(x[:1]).variance)

    return *both_strategies(s, fantasy), lambda: s.bare.joint(x)


def strategy_update(s, rows):
    (batches, calls), x = stream_of(s, rows), s.inputs(rows)
    strategy = s.variational(ovc.OVCVariationalStrategy).variational_strategy
    strategy.update(*s.data(16 * s.size))
    ours = lambda: strategy.update(*next(batches))  # noqa: E731
    ours.calls = calls
    return ours, rows <= 1000 and strategy_fantasy(s, rows)[1], lambda: s.bare.absorb(x)


SHAPES = [
    *({"size": size} for size in (16, 20, 2048)),
    *({"d": d} for d in (1, 200)),
    *({"kernel": kernel} for kernel in ("sum", "product", "deep")),
    {"dtype": torch.float32},
]
OUTPUTS = [{"outputs": 2}, {"outputs": 8}, {"outputs": 2, "size": 20}, {"outputs": 8, "size": 20}]
OTHERS = [{"likelihood": name} for name in LIKELIHOODS if name != "Gaussian"]
ALL = SHAPES + OUTPUTS + OTHERS
AUTOMATIC = [{"size": size, "automatic": True} for size in (300, 1000)]
# The feature, its numbers of rows (the first goes with each variation), and the variations
PLAN = [
    (construct, [0], ALL + AUTOMATIC),
    (fit, [0], [c for c in ALL if c not in ({"size": 2048}, {"kernel": "deep"}, {"outputs": 8})]),
    (fit, [0], AUTOMATIC[:1]),
    (predict, [1000, 1, 100_000], [*ALL, {"kernel": "categories"}]),
    (paths, [1000, 10], SHAPES[:5]),
    (sample, [4, 200], SHAPES + OUTPUTS),
    (sample_one_set, [2000, 300], []),
    (condition, [4, 1000], ALL),
    (update, [100, 1, 1000, 100_000], [change for change in ALL if change.get("size") != 20]),
    (update_and_predict, [100], OUTPUTS[:2]),
    (small_stream, [20], []),
    (update, [1], [{"size": 16}, {"size": 2048}, {"half_life": 500}, *OTHERS]),
    (remove, [1, 100], []),
    (save_and_load, [0], []),
    (knowledge_gradient, [0], ALL),
    (two_steps, [0], SHAPES + OTHERS[:1]),
    (log_ei, [0], SHAPES + OUTPUTS),
    (noisy_ei, [100], SHAPES[2:] + OUTPUTS[:1]),
    (integrated_variance, [512, 10_000], SHAPES + OTHERS[:1]),
    (level_sets, [1000, 5000], SHAPES + OTHERS[:2]),
    (pool_kg, [1000, 5000], SHAPES + OTHERS[:2]),
    (thompson, [2000, 100, 50_000], SHAPES),
    (strategy_predict, [1000, 1, 100_000], SHAPES),
    (strategy_train, [1000, 128], SHAPES[:2] + SHAPES[3:]),
    (strategy_fantasy, [4], SHAPES),
    (strategy_update, [100, 1, 100_000], SHAPES),
]


def milliseconds(functions, budget, device):
    """The mean time of a call of each. They take turns, and the best of three turns counts."""
    best = [math.nan] * len(functions)
    for turn in range(3):
        for i, function in enumerate(functions):
            if not function or (
                turn > 0 and best[i] * getattr(function, "calls", 1) > 3e4 * budget
            ):
                continue
            clock, calls = Clock(device), 0
            while not calls or clock.seconds < budget:
                with clock:
                    for _ in range(getattr(function, "calls", 1)):
                        function()
                        calls += 1
            best[i] = min(1e3 * clock.seconds / calls, best[i] if turn else math.inf)
    return best


def main():
    args = options(__doc__, only=("", "a regular expression for 'feature, variation'"))
    jobs = {}  # by setup, so that each model is built once
    for feature, counts, variations in PLAN:
        cases = [({}, rows) for rows in counts] + [(change, counts[0]) for change in variations]
        if args.quick:
            cases = [({"size": 16, "d": 2}, min(counts[0], 40))]
        for change, rows in cases:
            label = " ".join(f"{name}={value}" for name, value in change.items())
            if re.search(args.only, f"{feature.__name__}, {label}"):
                jobs.setdefault(label, (change, {}))[1][feature, rows] = None
    results = []
    for label, (change, features) in jobs.items():
        setup = Setup(args.device, **change)
        for feature, rows in features:
            times = milliseconds(feature(setup, rows), 0 if args.quick else 0.04, args.device)
            results.append((feature.__name__, label, rows or "", *times))
    table = pd.DataFrame(results, columns=["feature", "variation", "rows", "ours", "peer", "floor"])
    table = table.assign(speed_up=table.peer / table.ours, over_floor=table.ours / table.floor)
    show("Milliseconds a call", table.sort_values("feature", kind="stable"))
    ranges = table.groupby("feature", sort=False)[["speed_up", "over_floor"]]
    ranges = ranges.agg(["min", "median", "max"])
    ranges.columns = ranges.columns.map(" ".join)
    show("Over each feature's cases", ranges.reset_index())
    print(f"\nSlower than the peer: {(table.speed_up < 1).sum()} of {table.peer.count()}")
    heavy = table.over_floor[table.ours > 5].dropna()
    print(f"Over 5 ms and over twice the floor: {(heavy > 2).sum()} of {len(heavy)}")


if __name__ == "__main__":
    main()

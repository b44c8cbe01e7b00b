"""Comparing decision loops on paired seeds.

A method is a generator function of the options and a `Clock`. After each round it yields the number
of evaluations so far and its score. It runs its modelling and deciding inside `with clock:`.
"""

import multiprocessing
import re
import warnings
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from botorch.acquisition import qKnowledgeGradient
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.optim.fit import fit_gpytorch_mll_scipy
from gpytorch.mlls import ExactMarginalLogLikelihood
from matplotlib.figure import Figure
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from gpml_ovc import OnlineVariationalGP, maximize, qOnlineKnowledgeGradient

from .common import Clock, options, show


def loop_options(description, seeds, **extra):
    return options(
        description,
        seeds=(seeds, "how many"),
        first_seed=(0, "the first; settings were chosen on seeds from 1,000"),
        workers=(2, "processes, of one thread each"),
        only=("", "a regular expression for the methods to run"),
        out=(Path("results"), "the folder for the plot and each run's trace"),
        reuse=("$^", "a regular expression for the methods whose saved traces to use"),
        **extra,
    )


def compare(title, score, methods, args):
    """Run each method on each seed, print the final scores, and plot. Returns the traces.

    Differences and time ratios are against the first method.
    """
    seeds = range(args.first_seed, args.first_seed + (2 if args.quick else args.seeds))
    jobs = [(name, seed) for seed in seeds for name in methods if re.search(args.only, name)]
    folder = args.out / _slug(title)
    folder.mkdir(parents=True, exist_ok=True)
    run = partial(_trace, methods, args, folder)
    if args.quick:
        traces = pd.concat(map(run, jobs))
    else:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(args.workers, context, torch.set_num_threads, (1,)) as pool:
            traces = pd.concat(pool.map(run, jobs))
    show(f"{title}: {score} after {traces.evaluations.max()} evaluations", _summary(traces))
    _plot(traces, title, score).savefig(folder.with_suffix(".png"), dpi=100)
    return traces


def _slug(text):
    return re.sub(r"\W+", "_", text.lower())


def _trace(methods, args, folder, job):
    name, seed = job
    path = folder / f"{_slug(name)}_{seed}.csv"
    if not (re.search(args.reuse, name) and path.exists()):
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(seed)
        clock = Clock(args.device)
        with warnings.catch_warnings():
            warnings.showwarning = lambda *_: None  # BoTorch's optimisers force theirs through
            rows = [
                (count, float(value), clock.seconds) for count, value in methods[name](args, clock)
            ]
        pd.DataFrame(rows, columns=["evaluations", "score", "seconds"]).to_csv(path, index=False)
    return pd.read_csv(path).assign(method=name, seed=seed)


def _summary(traces):
    final = traces.groupby(["seed", "method"], sort=False).last().unstack()
    names = traces.method.unique()
    scores, seconds = final["score"][names], final["seconds"][names].mean()
    gaps = scores.sub(scores[names[0]], axis=0)
    columns = {
        "mean": scores.mean(),
        "s.e.": scores.sem(),
        "paired difference": gaps.mean(),
        "its s.e.": gaps.sem(),
        "seconds": seconds,
        "time ratio": seconds / seconds.iloc[0],
    }
    return pd.DataFrame(columns).reset_index()


def _plot(traces, title, score):
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    by_count, by_time = figure.subplots(1, 2, sharey=True)
    for name, trace in traces.groupby("method", sort=False):
        rounds = trace.groupby("evaluations")
        mean, error, seconds = rounds.score.mean(), rounds.score.sem(), rounds.seconds.mean()
        (line,) = by_count.plot(mean, label=name)
        band = {"color": line.get_color(), "alpha": 0.2, "linewidth": 0}
        by_count.fill_between(mean.index, mean - error, mean + error, **band)
        if seconds.iloc[-1] > 0.01:  # choosing at random takes no time
            by_time.plot(seconds, mean, color=line.get_color())
            by_time.fill_between(seconds, mean - error, mean + error, **band)
    by_count.set(title=title, xlabel="evaluations", ylabel=score)
    by_time.set(xlabel="seconds of modelling and deciding", xscale="log")
    by_count.legend(fontsize="small")
    return figure


class Learner:
    """Our side of a loop: update each round, and refit when the data have grown by half."""

    def __init__(self, max_steps=100, **options):
        self.max_steps, self.options = max_steps, options
        self.gp, self.rows, self.fitted_on = None, 0, 0

    def observe(self, X, Y, Yvar=None):
        if self.gp is None:
            self.gp = OnlineVariationalGP(X, Y, Yvar, **deepcopy(self.options))
        else:
            self.gp.update(X, Y, Yvar)
        self.rows += len(Y)
        if self.rows >= 1.5 * self.fitted_on:
            self.gp.fit(self.max_steps, progress=False)
            self.fitted_on = self.rows
        return self.gp


class Refitter:
    """The peer's side: a new exact GP each round, whose fit starts from the last one's result."""

    def __init__(self, build=SingleTaskGP, max_steps=100):
        self.build, self.max_steps, self.gp, self.batches = build, max_steps, None, []

    def observe(self, *batch):
        self.batches.append(batch)
        old, self.gp = self.gp, self.build(*map(torch.cat, zip(*self.batches, strict=True)))
        if old is not None:
            vector_to_parameters(parameters_to_vector(old.parameters()), self.gp.parameters())
        mll = ExactMarginalLogLikelihood(self.gp.likelihood, self.gp)
        fit_gpytorch_mll_scipy(mll.train(), options={"maxiter": self.max_steps})
        return self.gp.eval()


def decide(function, bounds, q, restarts, raw, steps):
    """Our KG goes to `maximize`, and every other acquisition to BoTorch's optimiser."""
    if isinstance(function, qOnlineKnowledgeGradient):
        return maximize(function, bounds, q, restarts, raw, steps)[0]
    options = {"maxiter": steps}
    if isinstance(function, qKnowledgeGradient):
        options |= {"num_inner_restarts": restarts, "raw_inner_samples": raw}
    return optimize_acqf(
        function, bounds, q, restarts, raw, options, retry_on_optimization_warning=False
    )[0]


def unit_cube(width, device):
    return torch.tensor([[0.0] * width, [1.0] * width], device=device)

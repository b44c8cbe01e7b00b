"""Few-shot regression: GPML against its published variants and its rivals, in equal time."""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
import torch

from gpml_ovc import GPML

from .common import options, show
from .task_families import PROBLEMS

# All share the default network, optimiser and early stopping. MAML learns its step sizes.
METHODS = {
    "default": {},
    "full": {"residual": False},
    "lite": {"residual": False, "variant": "lite"},
    "bayes": {"variant": "bayes"},
    "maml": {"residual": False, "num_inducing_tasks": 0, "inner_steps": 5},
    "deep-kernel": {"num_inducing_tasks": 0, "inner_steps": 0},
}
SECONDS = dict.fromkeys(PROBLEMS, 20) | {"six-families": 90, "light-block": 30, "light-random": 30}


def scores(mean, variance, y):
    squares = (mean - y).square()
    return {
        "MSE": squares.mean().item(),
        "NLL": (squares / variance + (2 * math.pi * variance).log()).mean().item() / 2,
        "90% cover": (squares < 1.645**2 * variance).double().mean().item(),
    }


def empirical_covariance(problem):
    """Gaussian conditioning with the motes' sample mean and covariance."""
    table, sites, k = problem.table, problem.test_sites, problem.shots
    mean, seen = table.nanmean(0), (~table.isnan()).double()
    centred = (table - mean).nan_to_num()
    values, vectors = torch.linalg.eigh(centred.mT @ centred / (seen.mT @ seen))
    covariance = ((vectors * values.clamp_min(0.01)) @ vectors.mT)[sites[..., None], sites[:, None]]
    gain = torch.linalg.solve(covariance[:, :k, :k], covariance[:, :k, k:]).mT
    shift = gain @ (problem.test_y[:, :k] - mean[sites[:, :k], None])
    variance = (covariance[:, k:, k:] - gain @ covariance[:, :k, k:]).diagonal(0, -2, -1)
    return mean[sites[:, k:]] + shift.squeeze(-1), variance


def run(name, method, seed, args):
    torch.set_default_dtype(torch.float64)
    if not args.quick:
        torch.set_num_threads(1)
    problem = PROBLEMS[name](args, seed)
    k, x, y = problem.shots, problem.test_x, problem.test_y
    if method == "empirical":
        mean, variance = empirical_covariance(problem)
    else:
        learner = GPML(**METHODS[method])
        steps = 3 if args.quick else 10**6
        learner.fit(
            problem.tasks,
            k,
            steps=steps,
            max_seconds=args.time_factor * SECONDS[name],
            seed=seed,
            progress=False,
        )
        normal = learner.predict(x[:, :k], y[:, :k], x[:, k:])
        mean, variance = normal.mean, normal.variance
    return {"problem": name, "method": method, **scores(mean, variance, y[:, k:, 0])}


def main():
    args = options(
        __doc__,
        problems=(tuple(PROBLEMS), "which to run"),
        methods=((*METHODS, "empirical"), "which to run; the last applies to light"),
        seeds=(3, "how many"),
        time_factor=(1.0, "multiplies each problem's training time"),
        rival_seeds=(1, "how many for the methods other than the default"),
        workers=(2, "runs at a time"),
    )
    jobs = [
        (name, method, seed, args)
        for name in args.problems
        for method in args.methods
        for seed in range(
            1 if args.quick else args.seeds if method == "default" else args.rival_seeds
        )
        if method != "empirical" or name.startswith("light")
    ]
    if args.quick:
        rows = [run(*job) for job in jobs if job[1] == "default" or job[0] == "light-block"]
    else:
        with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
            rows = list(pool.map(run, *zip(*jobs, strict=True)))
    groups = pd.DataFrame(rows).groupby(["problem", "method"], sort=False)
    table = groups.mean().assign(**{"MSE s.e.": groups["MSE"].sem()})
    show("Means over seeds", table.reset_index())


if __name__ == "__main__":
    main()

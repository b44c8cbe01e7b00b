"""Hartmann-6 under the constraint Σx ≤ 3, seen with Gaussian noise or through Poisson counts."""

from functools import partial

import torch
from botorch.acquisition import qKnowledgeGradient, qLogNoisyExpectedImprovement
from botorch.acquisition.objective import ConstrainedMCObjective, GenericMCObjective
from botorch.acquisition.utils import get_infeasible_cost
from botorch.models import ModelListGP
from botorch.sampling import SobolQMCNormalSampler
from botorch.test_functions import Hartmann

from gpml_ovc import IndependentOutputs, LogPoissonLikelihood, qOnlineKnowledgeGradient

from .loops import Learner, Refitter, compare, decide, loop_options, unit_cube

NOISE, STARTS, Q = 0.5, 10, 3
OPTIMUM = 3.32237


def value(samples, X=None):
    return samples[..., 0]


def excess(samples):
    return samples[..., 1]


def our_kg(model, x, fantasies):
    return qOnlineKnowledgeGradient(model, fantasies, constraints=[excess])


def exact_kg(model, x, fantasies):
    cost = get_infeasible_cost(x, model, value)
    objective = ConstrainedMCObjective(value, [excess], infeasible_cost=cost)
    return qKnowledgeGradient(model, fantasies, objective=objective)


def log_nei(model, x, fantasies):
    sampler = SobolQMCNormalSampler(torch.Size([256]))
    return qLogNoisyExpectedImprovement(
        model, x, sampler, GenericMCObjective(value), constraints=[excess]
    )


def loop(is_counts, is_ours, acquisition, args, clock):
    rounds, fantasies, restarts, raw, steps = (
        (1, 2, 1, 4, 2) if args.quick else (args.rounds, args.fantasies, 4, 128, 50)
    )
    hartmann, bounds = Hartmann(negate=True).to(args.device), unit_cube(6, args.device)
    new, noises = torch.rand(STARTS, 6), torch.randn(STARTS + Q * rounds, 2).to(args.device)
    x, new = bounds[:0], new.to(args.device)
    counter = {"likelihood": LogPoissonLikelihood()} if is_counts else {}
    sides = [Learner(**counter), Learner()] if is_ours else [Refitter(), Refitter()]
    for step in range(rounds + 1):
        noise, x = NOISE * noises[len(x) : len(x) + len(new)], torch.cat([x, new])
        yield len(x), OPTIMUM - (hartmann(x) * (x.sum(-1) <= 3)).max()
        if step == rounds or acquisition is None:
            new = torch.rand_like(x[:Q])
            continue
        y = hartmann(new)[:, None] + noise[:, :1]
        slack = new.sum(-1, keepdim=True) - 3 + noise[:, 1:]
        known = torch.full_like(y, NOISE**2)
        outcome = (torch.poisson(y.exp()),) if is_counts else (y, known)
        with clock:
            models = sides[0].observe(new, *outcome), sides[1].observe(new, slack, known)
            function = acquisition(
                (IndependentOutputs if is_ours else ModelListGP)(*models), x, fantasies
            )
            new = decide(function, bounds, Q, restarts, raw, steps)


def main():
    args = loop_options(
        __doc__,
        seeds=8,
        problems=(("gaussian", "poisson"), "which to run"),
        rounds=(25, "of three points"),
        fantasies=(32, "for KG"),
    )
    for problem in args.problems:
        run = partial(loop, problem == "poisson")
        methods = {
            "ours, KG": partial(run, True, our_kg),
            "ours, qLogNEI": partial(run, True, log_nei),
            **({"exact, KG": partial(run, False, exact_kg)} if problem == "gaussian" else {}),
            "exact, qLogNEI": partial(run, False, log_nei),
            "random": partial(run, True, None),
        }
        title = "Poisson-Hartmann-6" if problem == "poisson" else "Constrained Hartmann-6"
        compare(title, "regret", methods, args)


if __name__ == "__main__":
    main()

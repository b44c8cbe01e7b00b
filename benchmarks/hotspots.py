"""Finding disease hotspots: 100 random surveys of 100 people, then 99 chosen one at a time."""

import math

import pandas as pd
import torch

from gpml_ovc import BinomialLikelihood, LevelSetLookahead, OnlineVariationalGP

from .common import now, options, read_csv, show, synthetic

THRESHOLD, PEOPLE, REFIT_EVERY = 0.1, 100, 10


def sites(name, args):
    if args.quick:
        x, y = synthetic(150, 3, args.device)
        return x, torch.sigmoid(2 * y[:, 0] - 6)
    frame = read_csv(args, f"hotspots/{name}").drop(columns="disease")
    values = torch.tensor(frame.to_numpy(float), device=args.device)
    return values[:, :-1], values[:, -1]


def campaign(x, prevalence, strategy, seed, rounds):
    torch.manual_seed(seed)
    cases = torch.distributions.Binomial(PEOPLE, prevalence).sample()
    order = torch.randperm(len(x), device=x.device)
    is_open = torch.ones_like(order, dtype=torch.bool).index_fill(0, order[:100], False)
    gp = OnlineVariationalGP(
        x[~is_open], cases[~is_open], likelihood=BinomialLikelihood(PEOPLE)
    ).fit()
    started = now()
    for step in range(1, rounds + 1):
        pool = is_open.nonzero().squeeze(-1)
        if strategy == "random":
            chosen = order[99 + step]
        else:
            values = LevelSetLookahead(
                gp, x[pool], math.log(THRESHOLD / (1 - THRESHOLD))
            ).evaluate_pool()
            chosen = pool[values.argmax()]
        is_open[chosen] = False
        gp.update(x[chosen], cases[chosen])
        if step == rounds or (step % REFIT_EVERY == 0 and strategy != "random"):
            gp.fit(progress=False)
    seconds = (now() - started) / rounds
    truth, latent = prevalence[is_open], gp.posterior(x[is_open]).mean[:, 0]
    return {
        "accuracy": ((latent.sigmoid() > THRESHOLD) == (truth > THRESHOLD)).double().mean().item(),
        "MSE": (gp.predict(x[is_open])[:, 0] - truth).square().mean().item(),
        "s a round": seconds,
    }


def main():
    args = options(
        __doc__,
        countries=(("civ", "mwi"), "which to run"),
        seeds=(20, "how many"),
        first_seed=(0, "the first"),
    )
    seeds, rounds = (
        (range(2), 2) if args.quick else (range(args.first_seed, args.first_seed + args.seeds), 99)
    )
    rows = [
        {
            "country": name,
            "strategy": strategy,
            **campaign(*sites(name, args), strategy, seed, rounds),
        }
        for name in args.countries
        for strategy in ("look-ahead", "random")
        for seed in seeds
    ]
    groups = pd.DataFrame(rows).groupby(["country", "strategy"])
    show(
        "On the sites not surveyed",
        groups.mean().join(groups.sem().add_suffix(" s.e.")).reset_index(),
    )


if __name__ == "__main__":
    main()

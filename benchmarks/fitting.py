"""`fit` against `SingleTaskVariationalGP` with `fit_gpytorch_mll`, on the UCI tables."""

import statistics

import torch
from botorch import fit_gpytorch_mll
from botorch.models import SingleTaskVariationalGP
from gpytorch.mlls import VariationalELBO

from gpml_ovc import OnlineVariationalGP

from .common import UCI_TABLES, options, show, timed, uci


def peer(table, size, cap):
    """It needs inputs in the unit cube and standardised targets, and gets them."""
    low, mean, scale = table.x.amin(0), table.y.mean(), table.y.std()
    width = (table.x.amax(0) - low).clamp_min(1e-12)

    def fit():
        x, y = (table.x - low) / width, (table.y - mean) / scale
        model = SingleTaskVariationalGP(x, y, inducing_points=size)
        elbo = VariationalELBO(model.likelihood, model.model, len(x))
        fit_gpytorch_mll(elbo, optimizer_kwargs={"timeout_sec": cap})
        return model

    seconds, model = timed(fit)
    with torch.no_grad():
        posterior = model.posterior((table.test_x - low) / width, observation_noise=True)
        return seconds, *table.score(mean + scale * posterior.mean, scale**2 * posterior.variance)


def compare(name, args):
    table, size = uci(args, name, 4000), 16 if args.quick else 128
    seconds, model = timed(
        lambda: OnlineVariationalGP(table.x, table.y, inducing_points=size).fit(progress=False)
    )
    ours, theirs = (seconds, *table.score_model(model)), peer(table, size, args.cap)
    row = {"table": name, "speed-up": theirs[0] / ours[0]}
    for measure, a, b in zip(("s", "RMSE", "NLL"), ours, theirs, strict=True):
        row |= {f"ours, {measure}": a, f"peer, {measure}": b}
    return row


def main():
    args = options(__doc__, cap=(120.0, "the most seconds that the peer gets"))
    args.cap = 0.3 if args.quick else args.cap
    rows = [compare(name, args) for name in UCI_TABLES[: 1 if args.quick else None]]
    speedup = statistics.geometric_mean(row["speed-up"] for row in rows)
    show(f"Geometric mean speed-up: {speedup:.1f}", rows)


if __name__ == "__main__":
    main()

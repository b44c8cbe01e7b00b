"""Test RMSE after a stream, against a batch fit with the same budget and hyperparameters."""

import copy
import statistics

import torch

from gpml_ovc import OnlineVariationalGP

from .common import UCI_TABLES, options, show, uci

PUBLISHED_RULE = {"pivot_margin": 1, "num_recent": 0, "pivot_by_usage": False, "memory_size": 10**9}


def blank_like(fitted, x, y, **settings):
    names = ("likelihood", "covar_module", "mean_module", "outcome_transform")
    modules = copy.deepcopy({name: getattr(fitted, name) for name in names})
    budget = len(fitted.inducing_points)
    return OnlineVariationalGP(x[:0], y[:0], inducing_points=budget, **modules, **settings)


def stream(model, x, y):
    for rows, targets in zip(x.split(64), y.split(64), strict=True):
        model.update(rows, targets)
    return model


def compare(name, args):
    table = uci(args, name, 10_000)
    x, y, count = table.x, table.y, 1 if args.quick else 5
    first = min(2000, len(x) // 2)
    fitted = OnlineVariationalGP(x[:first], y[:first], inducing_points=16 if args.quick else 256)
    fitted.fit(progress=False)
    batch = table.score_model(blank_like(fitted, x, y).update(x, y))[0]

    def excess(orders, **settings):
        models = (stream(blank_like(fitted, x, y, **settings), x[i], y[i]) for i in orders)
        return 100 * (statistics.mean(table.score_model(m)[0] for m in models) / batch - 1)

    shuffles = [torch.randperm(len(x)) for _ in range(count)]
    # By each of the first columns in turn, and by their sum if there are too few.
    sorts = torch.cat([x, (x / x.std(0)).nansum(-1, keepdim=True)], dim=-1).argsort(0).mT[:count]
    continued = table.score_model(stream(copy.deepcopy(fitted), x[first:], y[first:]))[0]
    return {
        "table": name,
        "batch RMSE": batch,
        "shuffled": excess(shuffles),
        "sorted": excess(sorts),
        "after fit": 100 * (continued / batch - 1),
        "published, shuffled": excess(shuffles[:1], **PUBLISHED_RULE),
    }


def main():
    args = options(__doc__)
    rows = [compare(name, args) for name in UCI_TABLES[: 1 if args.quick else None]]
    show("Excess RMSE over the batch fit, %", rows)


if __name__ == "__main__":
    main()

"""Fit on the first rows of a CSV file, stream the rest, and choose the next experiments.

The last rows are held back to measure the error. The experiments are chosen among the rows whose
target is blank or, if there are none, among those held back.

    python examples/stream_csv.py plant.csv --target PE
    python examples/stream_csv.py runs.csv --target metric_error --minimise --where task=heart
"""

import argparse
import csv
import sys
import time

import pandas as pd
import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform

from gpml_ovc import OnlineVariationalGP, qOnlineKnowledgeGradient


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("csv", help="a table with a header row; it may be compressed")
    parser.add_argument("--target", required=True, help="the column to predict")
    parser.add_argument("--ignore", nargs="+", default=[], help="columns that are not inputs")
    parser.add_argument("--where", metavar="COLUMN=VALUE", help="use only these rows")
    parser.add_argument("--minimise", action="store_true", help="look for low targets")
    parser.add_argument("--fit", type=float, default=0.2, help="share of rows to fit on")
    parser.add_argument("--test", type=float, default=0.2, help="share of rows to hold back")
    parser.add_argument("--choose", type=int, default=5, help="how many experiments to choose")
    parser.add_argument("--sep", help="the column separator, if pandas does not recognise it")
    parser.add_argument("--decimal", default=".", help="the decimal mark")
    return parser.parse_args()


def read_table(args):
    """The inputs and the targets, indexed by row number from 1."""
    table = pd.read_csv(
        args.csv, sep=args.sep, engine="python", decimal=args.decimal, index_col=False
    )
    table = table.rename(index=lambda i: i + 1, columns=str.strip).dropna(how="all")
    unused = list(args.ignore)
    if args.where:
        column, _, value = args.where.partition("=")
        unused.append(column)
    if missing := [name for name in [args.target, *unused] if name not in table]:
        raise ValueError(
            f"Expected the columns {missing}, but the first line has {list(table)}. Check the "
            "names and --sep, and that the header comes first."
        )
    if args.where:
        table = table[table[column].astype(str) == value]
    table = table.drop(columns=unused)
    table = table.drop(columns=[c for c in table if c != args.target and table[c].isna().all()])
    numbers = table.apply(pd.to_numeric, errors="coerce")
    for name in table:
        wrong = numbers[name].isna() & (table[name].notna() | (name != args.target))
        if wrong.any():
            raise ValueError(
                f"Expected a number in column {name!r}, but row {wrong.idxmax()} has "
                f"'{table[name][wrong].iloc[0]}'. Fix it, set --decimal, or --ignore the column."
            )
    return numbers.drop(columns=args.target), numbers[args.target]


def run(args):
    X, y = read_table(args)
    known = y.dropna().index
    num_fit, num_seen = round(args.fit * len(known)), round((1 - args.test) * len(known))
    if not 2 <= num_fit <= num_seen < len(known):
        raise ValueError(
            f"Expected rows to fit on and rows to hold back, but got {num_fit} and "
            f"{len(known) - num_seen} of {len(known)}. Check --where, --fit and --test."
        )
    first, rest, test = known[:num_fit], known[num_fit:num_seen], known[num_seen:]

    def report(stage, started):
        posterior = gp.posterior(X.loc[test], observation_noise=True)
        errors = posterior.mean.squeeze(-1) - torch.tensor(y[test].to_numpy())
        covered = (errors.abs() < 1.645 * posterior.variance.squeeze(-1).sqrt()).double().mean()
        rmse = errors.square().mean().sqrt()
        print(f"{stage}: test RMSE {rmse:.4g}, 90% intervals cover {covered:.0%}")
        print(f"  ({time.perf_counter() - started:.1f} s)", file=sys.stderr)

    print(f"{len(test)} rows held back, whose targets have a deviation of {y[test].std():.4g}")
    started = time.perf_counter()
    gp = OnlineVariationalGP(X.loc[first], y[first]).fit()
    report(f"Fitted on {len(first)} rows", started)

    started = time.perf_counter()
    for start in range(0, len(rest), 64):
        rows = rest[start : start + 64]
        gp.update(X.loc[rows], y[rows])
    report(f"Streamed {len(rest)} more", started)

    pool = y.index[y.isna()] if y.isna().any() else test
    sign = torch.tensor([-1.0 if args.minimise else 1.0], dtype=torch.float64)
    acquisition = qOnlineKnowledgeGradient(
        gp, posterior_transform=ScalarizedPosteriorTransform(sign)
    )
    picks, gains = acquisition.select_from_pool(X.loc[pool], min(args.choose, len(pool)))
    chosen = X.loc[pool[picks.tolist()]]
    results = {
        "predicted": gp.posterior(chosen).mean.squeeze(-1).numpy(),
        "expected gain": gains.numpy(),
        "actual": y[chosen.index],
    }
    print(f"Next experiments, of {len(pool)} rows not yet seen:")
    print(
        pd.concat([chosen, pd.DataFrame(results)], axis=1).to_string(float_format="{:.5g}".format)
    )


if __name__ == "__main__":
    try:
        run(parse_arguments())
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"error: {error}")

"""Options, timing, tables and data loading for all benchmarks."""

import argparse
import statistics
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch

UCI_TABLES = ("powerplant", "skillcraft", "elevators", "protein", "kin40k")


def options(description, **extra):
    """Parse the shared options and `extra` ones, given as name=(default, help)."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--data", type=Path, help="the data folder; see docs/benchmarks.md")
    parser.add_argument("--quick", action="store_true", help="a tiny run on made-up data")
    for name, (default, text) in extra.items():
        many = isinstance(default, tuple)
        kind = type(default[0] if many else default)
        flag = "--" + name.replace("_", "-")
        parser.add_argument(
            flag, type=kind, nargs="+" if many else None, default=default, help=text
        )
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    warnings.filterwarnings("ignore", module="botorch|gpytorch|linear_operator")
    warnings.filterwarnings("ignore", "The model inputs are of type")
    return parser.parse_args()


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock:
    """Adds up the time inside `with` blocks: on a CPU, the process's own, whatever else runs."""

    def __init__(self, device):
        self.read, self.seconds = time.process_time if device.type == "cpu" else now, 0.0

    def __enter__(self):
        self.seconds -= self.read()

    def __exit__(self, *_):
        self.seconds += self.read()


def timed(function):
    """The seconds that one call takes, and its result."""
    started = now()
    result = function()
    return now() - started, result


def median_seconds(function, budget=1.0):
    """The median time of calls made for about `budget` seconds, after one to warm up."""
    function()
    times = []
    while len(times) < 3 or sum(times) < budget:
        times.append(timed(function)[0])
    return statistics.median(times)


def show(title, rows):
    print(f"\n{title}")
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format), flush=True)


def data_folder(args):
    if args.data is None:
        raise SystemExit("Pass --data FOLDER (see docs/benchmarks.md), or --quick.")
    return args.data


def read_csv(args, name):
    return pd.read_csv(data_folder(args) / f"{name}.csv.gz")


def synthetic(n, d, device):
    x = torch.rand(n, d).to(device)
    return x, torch.sin(3 * x).sum(-1, keepdim=True) + 0.1 * torch.randn(n, 1).to(device)


@dataclass
class Table:
    x: torch.Tensor
    y: torch.Tensor
    test_x: torch.Tensor
    test_y: torch.Tensor

    def score(self, mean, variance):
        """Test RMSE and NLL, on the scale of targets with unit deviation."""
        scale, normal = self.y.std(), torch.distributions.Normal(mean, variance.sqrt())
        rmse = (mean - self.test_y).square().mean().sqrt() / scale
        return rmse.item(), (-normal.log_prob(self.test_y).mean() - scale.log()).item()

    def score_model(self, model):
        posterior = model.posterior(self.test_x, observation_noise=True)
        return self.score(posterior.mean, posterior.variance)


def uci(args, name, rows):
    """A shuffled table in raw units, with up to `rows` training rows.

    The first tenth (at most 2,000 rows) is the test set. As many again are set aside: the package's
    defaults were chosen on those.
    """
    if args.quick:
        return Table(*synthetic(300, 3, args.device), *synthetic(50, 3, args.device))
    frame = read_csv(args, f"uci/{name}").drop(columns="fold", errors="ignore")
    values = torch.tensor(frame.to_numpy(float))
    values = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]
    held = min(len(values) // 10, 2000)
    train, test = values[2 * held :][:rows].to(args.device), values[:held].to(args.device)
    return Table(train[:, :-1], train[:, -1:], test[:, :-1], test[:, -1:])

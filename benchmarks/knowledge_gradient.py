"""The knowledge gradient against BoTorch's on an exact GP of M points."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from botorch.acquisition import qKnowledgeGradient
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.test_functions import Hartmann

from gpml_ovc import OnlineVariationalGP, maximize, qOnlineKnowledgeGradient

from .common import median_seconds, options, show, synthetic, timed

D, Q, RESTARTS = 6, 4, 10
MEMORY_CAP = 14 * 2**30  # BoTorch's KG at M = 1,024 would take all the machine has


def models(size, device):
    """An exact GP on `size` rows, and a sparse one with its kernel and 4 times the rows."""
    x, y = synthetic(4 * size, D, device)
    exact = SingleTaskGP(x[:size], y[:size]).eval()
    sparse = OnlineVariationalGP.from_model(exact, inducing_points=size)
    return exact, sparse.update(x[size:], y[size:])


def bare_closed_form(exact, draws):
    """The same value from plain tensor operations, with nothing checked and all else cached."""
    (z,), scale = exact.train_inputs, exact.covar_module.lengthscale.detach()
    noise, level = exact.likelihood.noise.detach(), exact.mean_module.constant.detach()
    z, transform = z / scale, exact.outcome_transform

    def kernel(a, b):
        return torch.exp(
            a @ b.mT - (a * a).sum(-1)[..., None] / 2 - (b * b).sum(-1)[..., None, :] / 2
        )

    lower = torch.linalg.cholesky(kernel(z, z) + noise * torch.eye(len(z)).to(z))
    precision, identity = torch.cholesky_inverse(lower), torch.eye(Q).to(z)
    weights = precision @ (exact.train_targets - level)

    def value(X):
        x, inner = (X / scale).split([Q, len(draws)], dim=-2)
        k_x, k_inner = kernel(x, z), kernel(inner, z)
        solved = k_x @ precision
        root = torch.linalg.cholesky(kernel(x, x) - solved @ k_x.mT + noise * identity)
        cross = kernel(inner, x) - k_inner @ solved.mT
        shift = cross * torch.linalg.solve_triangular(root.mT, draws.mT, upper=True).mT
        means = level + k_inner @ weights + shift.sum(-1)
        return transform.means[0, 0] + transform.stdvs[0, 0] * means.mean(-1)

    return value


def value_and_gradient(function, X):
    return lambda: torch.autograd.grad(function(X).sum(), X)


def extra_megabytes(size, fantasies, device):
    """Peak memory beyond the data's, from building the acquisition to its gradient."""
    torch.set_default_dtype(torch.float64)
    exact, X = SingleTaskGP(*synthetic(size, D, device)), torch.rand(RESTARTS, Q + fantasies, D)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    value_and_gradient(qOnlineKnowledgeGradient(exact, fantasies), X.to(device).requires_grad_())()
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**10


def one_evaluation(size, fantasies, args):
    exact, sparse = models(size, args.device)
    sampler = SobolQMCNormalSampler(torch.Size([fantasies]), seed=0)
    X = torch.rand(RESTARTS, Q + fantasies, D).to(args.device).requires_grad_()
    ours = qOnlineKnowledgeGradient(exact, fantasies, sampler)
    value = ours(X)
    bare = bare_closed_form(exact, sampler.base_samples.view(fantasies, Q))
    torch.testing.assert_close(bare(X), value)
    functions = {
        "ours": ours,
        "bare": bare,
        "ours, sparse": qOnlineKnowledgeGradient(sparse, fantasies, sampler),
        "BoTorch on ours": qKnowledgeGradient(sparse, fantasies, sampler),
        "peer": qKnowledgeGradient(exact, fantasies, sampler),
    }
    ms = {}
    for name, function in functions.items():
        try:
            ms[name] = 1e3 * median_seconds(value_and_gradient(function, X), 0 if args.quick else 2)
        except RuntimeError as error:
            if name != "peer" or "memory" not in str(error):
                raise
            ms[name] = float("nan")
    speedups = {
        f"peer / {name}": ms["peer"] / ms[name] for name in ms if name not in ("peer", "bare")
    }
    return {"M": size, **ms, **speedups, "ours / bare": ms["ours"] / ms["bare"]}


def whole_optimisation(size, fantasies, seed, args):
    torch.manual_seed(seed)
    exact, row = SingleTaskGP(*synthetic(size, D, args.device)), {"seed": seed}
    bounds = torch.tensor([[0.0] * D, [1.0] * D], device=args.device)
    raw = 16 if args.quick else 256
    for name, kind in (("ours", qOnlineKnowledgeGradient), ("peer", qKnowledgeGradient)):
        torch.manual_seed(seed)
        row[f"{name}, s"], (_, value) = timed(
            lambda kind=kind: optimize_acqf(kind(exact, fantasies), bounds, 1, RESTARTS, raw)
        )
        row[f"{name}, value"] = value.item()
    return {**row, "speed-up": row["peer, s"] / row["ours, s"]}


def optimisers(fantasies, seed, args):
    """Our KG for q = 4 on a model of 50 noisy values of Hartmann-6, under each optimiser."""
    torch.manual_seed(seed)
    x = torch.rand(50, D).to(args.device)
    y = Hartmann(negate=True).to(x)(x) + 0.1 * torch.randn(50).to(x)
    kg = qOnlineKnowledgeGradient(OnlineVariationalGP(x, y).fit(), fantasies)
    bounds, row = torch.tensor([[0.0] * D, [1.0] * D], device=args.device), {"seed": seed}
    sizes = (2, 4) if args.quick else (RESTARTS, 256)
    for optimiser in (maximize, optimize_acqf):
        seconds, (_, value) = timed(partial(optimiser, kg, bounds, Q, *sizes))
        row |= {f"{optimiser.__name__}, s": seconds, f"{optimiser.__name__}, value": value.item()}
    return row


def compiled(size, fantasies, args):
    ours = qOnlineKnowledgeGradient(models(size, args.device)[1], fantasies)
    X = torch.rand(RESTARTS, Q + fantasies, D).to(args.device).requires_grad_()
    eager, fused = (value_and_gradient(function, X) for function in (ours, torch.compile(ours)))
    row = {"M": size, "eager, ms": 1e3 * median_seconds(eager), "compiling, s": timed(fused)[0]}
    return {**row, "compiled, ms": 1e3 * median_seconds(fused)}


def main():
    args = options(__doc__, compile=(0, "1 to time only what torch.compile gains"))
    sizes, fantasies = ((16,), 4) if args.quick else ((64, 256, 1024), 64)
    if args.compile:
        show("Value and gradient on a sparse model", [compiled(256, fantasies, args)])
        return
    if not args.quick:  # in a fresh process, whose peak is not yet set by anything else
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            extra = pool.submit(extra_megabytes, sizes[-1], fantasies, args.device).result()
        print(f"Extra memory at M = {sizes[-1]}: {extra:.0f} MB")
        if args.device.type == "cpu":
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    rows = [one_evaluation(size, fantasies, args) for size in sizes]
    show("Value and gradient, ms (NaN: out of memory)", rows)
    seeds = range(1 if args.quick else 3)
    show("Optimisers", [optimisers(fantasies, seed, args) for seed in range(3 * len(seeds))])
    show("optimize_acqf", [whole_optimisation(sizes[0], fantasies, seed, args) for seed in seeds])


if __name__ == "__main__":
    main()

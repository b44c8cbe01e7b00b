"""Non-Gaussian data: accuracy on banana and volatility, and the speed of updates and of KG."""

import copy
import statistics

import torch
from botorch import fit_gpytorch_mll
from botorch.models import SingleTaskVariationalGP
from gpytorch.likelihoods import BernoulliLikelihood, PoissonLikelihood, StudentTLikelihood
from gpytorch.mlls import VariationalELBO

from examples import volatility
from gpml_ovc import BinomialLikelihood, OnlineVariationalGP, qOnlineKnowledgeGradient

from .common import median_seconds, options, read_csv, show, synthetic, timed


def labelled(n, d, device):
    x, y = synthetic(n, d, device)
    return x, (y[:, 0] + 0.3 * torch.randn_like(y[:, 0]) > 2 * d / 3).to(x)


def banana(args):
    """Sorted by the first input, in four batches. Only the first is fitted; no raw row is kept."""
    if args.quick:
        (x, y), (test_x, test_y) = labelled(200, 2, args.device), labelled(50, 2, args.device)
    else:
        train, test = (
            torch.tensor(read_csv(args, f"banana/{part}").to_numpy(float), device=args.device)
            for part in ("train", "test")
        )
        x, y, test_x, test_y = train[:, :2], train[:, 2] > 0, test[:, :2], test[:, 2] > 0
    batch = OnlineVariationalGP(x, y, likelihood=BernoulliLikelihood(), inducing_points=64).fit()
    first, *later = x[:, 0].argsort().chunk(4)
    options = {
        "likelihood": BernoulliLikelihood(),
        "inducing_points": 64,
        "memory_size": 0,
        "num_recent": 0,
    }
    stream = OnlineVariationalGP(x[first], y[first], **options).fit()
    for rows in later:
        stream.update(x[rows], y[rows])
    peer = SingleTaskVariationalGP(
        x,
        y.to(x)[:, None],
        BernoulliLikelihood(),
        inducing_points=64,
        covar_module=copy.deepcopy(batch.covar_module),
    )
    fit_peer(peer, 0.2 if args.quick else 60)
    scores = {
        "ours, streamed": stream.log_predictive(test_x, test_y),
        "ours, batch": batch.log_predictive(test_x, test_y),
        "GPyTorch, batch": peer_scores(peer, test_x, test_y),
    }
    show(
        "Banana",
        [{"method": name, "test NLL": -score.mean().item()} for name, score in scores.items()],
    )


def fit_peer(model, cap):
    elbo = VariationalELBO(model.likelihood, model.model, len(model.model.train_targets))
    # A failed line search ends the fit. BoTorch would retry from priors that it cannot sample.
    fit_gpytorch_mll(elbo, optimizer_kwargs={"timeout_sec": cap}, warning_handler=lambda _: True)


@torch.no_grad()
def peer_scores(model, x, y):
    return model.likelihood.log_marginal(y.to(x), model.model.eval()(x))


def update_speed(args):
    """The peer refits on all rows from where it was, by `fit_gpytorch_mll`."""
    n, size, cap = (100, 16, 0.2) if args.quick else (1000, 128, 60)
    (x, y), test = labelled(n + 320, 6, args.device), labelled(2000, 6, args.device)
    gp = OnlineVariationalGP(
        x[:n], y[:n], likelihood=BernoulliLikelihood(), inducing_points=size
    ).fit()
    peer = SingleTaskVariationalGP(
        x[:n],
        y[:n, None],
        BernoulliLikelihood(),
        inducing_points=gp.inducing_points,
        covar_module=copy.deepcopy(gp.covar_module),
    )
    fit_peer(peer, cap)
    ours, theirs, rows = [], [], []
    for start in range(n, n + 320, 10):
        ours.append(
            timed(lambda start=start: gp.update(x[start : start + 10], y[start : start + 10]))[0]
        )
        if len(theirs) < 2:
            peer.model.train_inputs, peer.model.train_targets = [x[: start + 10]], y[: start + 10]
            theirs.append(timed(lambda: fit_peer(peer, cap))[0])
            rows = [
                -gp.log_predictive(*test).mean().item(),
                -peer_scores(peer, *test).mean().item(),
            ]
    ours, theirs = statistics.mean(ours), statistics.mean(theirs)
    row = {"ours, ms": 1e3 * ours, "peer, ms": 1e3 * theirs, "speed-up": theirs / ours}
    show(f"Ten Bernoulli rows, M = {size}", [{**row, "ours, NLL": rows[0], "peer, NLL": rows[1]}])


def kg_speed(args):
    size, fantasies = (16, 4) if args.quick else (256, 64)
    x, y = synthetic(2 * size + 64, 6, args.device)
    X, ms = torch.rand(10, 4 + fantasies, 6).to(args.device).requires_grad_(), {}
    for name, likelihood, targets in (
        ("Gaussian", None, y),
        ("Bernoulli", BernoulliLikelihood(), y > 4),
        ("Poisson", PoissonLikelihood(), y.clamp_min(0).round()),
        ("binomial", BinomialLikelihood(10), y.clamp_min(0).round()),
        ("Student-t", StudentTLikelihood(), y),
    ):
        gp = OnlineVariationalGP(x, targets, likelihood=likelihood, inducing_points=size)
        function = qOnlineKnowledgeGradient(gp, fantasies)
        ms[name] = 1e3 * median_seconds(
            lambda f=function: torch.autograd.grad(f(X).sum(), X), 0 if args.quick else 1
        )
    show(
        f"KG value and gradient, M = {size}",
        [{"likelihood": k, "ms": v, "over Gaussian": v / ms["Gaussian"]} for k, v in ms.items()],
    )


def volatility_error(args):
    errors = []
    for seed in range(1 if args.quick else 10):
        torch.manual_seed(seed)
        times, returns, truth = (t.to(args.device) for t in volatility.sabr())

        def fitted(count, times=times, returns=returns):
            gp = OnlineVariationalGP(
                times[:count],
                returns[:count],
                likelihood=volatility.VolatilityLikelihood(),
                inducing_points=100,
            )
            return gp.fit(2 if args.quick else 100, progress=False)

        models = fitted(250).condition_on_observations(times[250:], returns[250:]), fitted(399)
        errors.append([volatility.error(gp, times[250:], truth[250:]) for gp in models])
    conditioned, refitted = map(statistics.mean, zip(*errors, strict=True))
    show(
        "Volatility, RMSE on the last 149 points",
        [{"conditioned": conditioned, "refitted": refitted, "ratio": conditioned / refitted}],
    )


def main():
    parts = {
        "banana": banana,
        "update": update_speed,
        "kg": kg_speed,
        "volatility": volatility_error,
    }
    args = options(__doc__, parts=(tuple(parts), "which to run"))
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()

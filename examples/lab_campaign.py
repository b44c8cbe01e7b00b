"""One round of a lab campaign per run of this script, so the process restarts between rounds.

Maximise a reaction's yield over temperature, time and catalyst, keeping the impurity below 2%. Some
runs fail, each is made in duplicate, and some results are still pending when the next are planned.

    for round in 1 2 3 4 5 6; do python examples/lab_campaign.py campaign.pt; done
"""

import sys
from pathlib import Path

import torch
from botorch.acquisition import GenericMCObjective
from botorch.optim import optimize_acqf_mixed
from botorch.sampling import SobolQMCNormalSampler
from botorch.utils.sampling import draw_sobol_samples
from gpytorch.likelihoods import BernoulliLikelihood

from gpml_ovc import OnlineVariationalGP, qOnlineKnowledgeGradient

CATALYSTS = ["Pd", "Ni", "Cu"]
BOUNDS = torch.tensor([[40.0, 1.0, 0.0], [140.0, 12.0, 2.0]], dtype=torch.float64)
MAX_IMPURITY = 2.0


def true_outcomes(X):
    """The yield in %, the impurity in % and the chance of failure. Only the lab knows these."""
    celsius, hours, catalyst = X.unbind(-1)
    peak = X.new_tensor([70.0, 90.0, 55.0])[catalyst.long()]
    conversion = peak * torch.exp(-(((celsius - 105) / 35) ** 2)) * (1 - torch.exp(-hours / 3))
    impurity = 0.3 + 2.0 * torch.exp((celsius - 105) / 20) * hours / 8
    return conversion, impurity, torch.sigmoid((celsius - 125) / 5)


def run_in_the_lab(X):
    """Rows of yield, impurity and whether the run failed. A failed run has no measurements."""
    conversion, impurity, risk = true_outcomes(X)
    failed = torch.bernoulli(risk)
    measured = torch.stack([conversion, impurity], -1) + X.new_tensor([2.0, 0.1]) * torch.randn(
        len(X), 2
    )
    return torch.cat([measured.masked_fill(failed[:, None] > 0, torch.nan), failed[:, None]], -1)


def plan(gp, pending, q=3):
    acquisition = qOnlineKnowledgeGradient(
        gp,
        num_fantasies=8,
        objective=GenericMCObjective(lambda outcomes, X: outcomes[..., 0]),
        constraints=[
            lambda outcomes: outcomes[..., 1] - MAX_IMPURITY,
            lambda outcomes: outcomes[..., 2],
        ],
        inner_sampler=SobolQMCNormalSampler(torch.Size([32])),
        cat_dims={2: range(len(CATALYSTS))},
    )
    catalysts, chosen = [{2: float(i)} for i in range(len(CATALYSTS))], pending
    for _ in range(q):  # one at a time, so that each may have its own catalyst
        acquisition.set_X_pending(chosen)
        options = {"maxiter": 20}
        point, _ = optimize_acqf_mixed(
            acquisition, BOUNDS, 1, 2, catalysts, 32, options, retry_on_optimization_warning=False
        )
        chosen = torch.cat([chosen, point])
    return chosen[len(pending) :]


def sample_recipes(count):
    X = draw_sobol_samples(BOUNDS, count, 1).squeeze(1)
    X[:, 2] = torch.arange(count) % len(CATALYSTS)
    return X


def recommend(gp):
    X = sample_recipes(3000)
    outcomes, spread = gp.predict(X), gp.posterior(X).variance.sqrt()
    is_safe = (outcomes[:, 1] + spread[:, 1] < MAX_IMPURITY) & (outcomes[:, 2] < 0.3)
    return X[outcomes[:, 0].where(is_safe, -torch.inf).argmax()]


def one_round(path):
    nothing = torch.empty(0, 3, dtype=torch.float64)
    gp = OnlineVariationalGP(
        nothing, nothing, likelihood=[None, None, BernoulliLikelihood()], cat_dims=[2]
    )
    if path.exists():
        saved = torch.load(path, weights_only=True)
        gp.load_state_dict(saved["model"])
        queue = saved["queue"]
    else:
        queue = sample_recipes(13)

    finished, pending = (
        queue[:-1].repeat(2, 1),
        queue[-1:],
    )  # in duplicate; the last is still running
    results = run_in_the_lab(finished)
    gp.update(finished, results).fit()
    queue = torch.cat([pending, plan(gp, pending)])
    torch.save({"model": gp.state_dict(), "queue": queue}, path)

    best = recommend(gp)
    conversion, impurity, _ = true_outcomes(best)
    print(f"{len(finished)} runs came back, of which {int(results[:, 2].sum())} failed.")
    print(f"Best so far: {best[0]:.0f} °C, {best[1]:.1f} h, {CATALYSTS[int(best[2])]}", end="; ")
    print(f"true yield {conversion:.1f}%, impurity {impurity:.2f}%")


if __name__ == "__main__":
    one_round(Path(sys.argv[1]))

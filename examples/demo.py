"""Stream noisy readings into a sparse GP, then let the knowledge gradient find the optimum."""

import time

import torch
from botorch.acquisition import PosteriorMean
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann

from gpml_ovc import OnlineVariationalGP, qOnlineKnowledgeGradient

torch.manual_seed(0)
truth = Hartmann(dim=3, negate=True)


def measure(X):
    return truth(X) + 0.1 * torch.randn(len(X), dtype=X.dtype)


def report(stage):
    rmse = (gp.posterior(test_X).mean.squeeze(-1) - truth(test_X)).square().mean().sqrt()
    print(f"{stage}: test RMSE {rmse:.3f}, {time.perf_counter() - started:.1f} s in")


# The past readings come from routine operation, which never took the third input above 0.5.
routine = torch.rand(7000, 3, dtype=torch.float64) * torch.tensor([1.0, 1.0, 0.5])
X, test_X = routine.split([5000, 2000])
started = time.perf_counter()

gp = OnlineVariationalGP(X[:1000], measure(X[:1000])).fit()
report("Fitted on 1,000 rows")

for rows in X[1000:].split(10):
    gp.update(rows, measure(rows))
report("Streamed 4,000 more")

for step in range(1, 13):
    acquisition = qOnlineKnowledgeGradient(gp, num_fantasies=32)
    batch, _ = optimize_acqf(acquisition, truth.bounds, q=3, num_restarts=4, raw_samples=128)
    gp.update(batch, measure(batch))
    best, _ = optimize_acqf(PosteriorMean(gp), truth.bounds, q=1, num_restarts=8, raw_samples=512)
    print(f"Round {step}: the best guess is worth {truth(best).item():.2f} (the optimum is 3.86)")
report("Done")

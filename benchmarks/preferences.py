"""Maximising a ten-dimensional utility from noisy comparisons within batches of three."""

import math
from functools import partial

import torch
from botorch.acquisition.preference import qExpectedUtilityOfBestOption
from botorch.models.pairwise_gp import PairwiseGP, PairwiseLaplaceMarginalLogLikelihood
from botorch.optim.fit import fit_gpytorch_mll_scipy
from botorch.sampling import SobolQMCNormalSampler

from gpml_ovc import PairwiseLikelihood, qOnlineKnowledgeGradient

from .loops import Learner, compare, decide, loop_options, unit_cube

D, STARTS, Q, NOISE = 10, 9, 3, 0.1


def utility(x):
    weights = (torch.arange(1, D + 1).to(x) / D).sqrt()
    return -torch.cos(2 * math.pi * x) @ weights


def judge(x, pairs):
    """The pairs, each with its winner first."""
    felt = utility(x)[pairs] + NOISE * torch.randn(pairs.shape).to(x)
    return pairs.gather(1, felt.argsort(dim=1, descending=True))


class PairwiseRefitter:
    """A new `PairwiseGP` each round, whose fit starts from the last one's result."""

    def __init__(self):
        self.gp = None

    def observe(self, x, pairs):
        old = self.gp
        if old is not None:
            pairs = torch.cat([old.unconsolidated_comparisons, pairs + len(self.x)])
            x = torch.cat([self.x, x])
        self.x, self.gp = x, PairwiseGP(x, pairs, covar_module=old and old.covar_module)
        mll = PairwiseLaplaceMarginalLogLikelihood(self.gp.likelihood, self.gp)
        fit_gpytorch_mll_scipy(mll.train(), options={"maxiter": 100})
        return self.gp.eval()


def eubo(model):
    return qExpectedUtilityOfBestOption(model, sampler=SobolQMCNormalSampler(torch.Size([128])))


def kg(model):
    return qOnlineKnowledgeGradient(model, 32)


def with_default_kernel():
    return Learner(likelihood=PairwiseLikelihood())


def with_peers_kernel():
    peer = PairwiseGP(torch.eye(2, D), torch.tensor([[0, 1]]))
    return Learner(likelihood=PairwiseLikelihood(), covar_module=peer.covar_module)


def loop(make_side, acquisition, args, clock):
    rounds, raw, steps = (2, 4, 2) if args.quick else (args.rounds, 128, 50)
    side = make_side()
    bounds, new = unit_cube(D, args.device), torch.rand(STARTS, D).to(args.device)
    pairs = torch.combinations(torch.arange(STARTS))
    pairs, best = pairs[torch.randperm(len(pairs))[: 2 * STARTS]].to(args.device), -math.inf
    for step in range(rounds + 1):
        best = max(best, utility(new).max().item())
        yield STARTS + Q * step, utility(bounds.mean(0)) - best
        if step == rounds or acquisition is None:
            new = torch.rand_like(new[:Q])
            continue
        verdicts = judge(new, pairs)
        with clock:
            function = acquisition(side.observe(new, verdicts))
            new = decide(function, bounds, Q, 3, raw, steps)
        pairs = torch.combinations(torch.arange(Q, device=args.device))


def main():
    args = loop_options(__doc__, seeds=5, rounds=(100, "of three points"))
    methods = {
        "ours, qEUBO": partial(loop, with_default_kernel, eubo),
        "ours, qEUBO, peer's kernel": partial(loop, with_peers_kernel, eubo),
        "ours, KG": partial(loop, with_default_kernel, kg),
        "PairwiseGP, qEUBO": partial(loop, PairwiseRefitter, eubo),
        "random": partial(loop, with_default_kernel, None),
    }
    compare("Preferences", "regret", methods, args)


if __name__ == "__main__":
    main()

"""Two-step look-ahead and integrated variance against BoTorch's, on an exact GP of M points."""

import torch
from botorch.acquisition import qMultiStepLookahead, qNegIntegratedPosteriorVariance
from botorch.models import SingleTaskGP

from gpml_ovc import qOnlineIntegratedVariance, qOnlineLookahead

from .common import median_seconds, options, show, synthetic
from .knowledge_gradient import RESTARTS, D, Q, value_and_gradient


def main():
    args = options(__doc__)
    size, fantasies, sites = (16, [2, 2], 8) if args.quick else (256, [10, 5], 512)
    exact = SingleTaskGP(*synthetic(size, D, args.device)).eval()
    points = torch.rand(sites, D).to(args.device)
    tree = qOnlineLookahead(exact, num_fantasies=fantasies)
    peer_tree = qMultiStepLookahead(exact, [1, 1], samplers=list(tree.samplers))
    cases = {
        "two-step": (tree, peer_tree, peer_tree.get_augmented_q_batch_size(1)),
        "integrated variance": (
            qOnlineIntegratedVariance(exact, points),
            qNegIntegratedPosteriorVariance(exact, points),
            Q,
        ),
    }
    rows = []
    for name, (*functions, q) in cases.items():
        X = torch.rand(RESTARTS, q, D).to(args.device).requires_grad_()
        ours, peer = (
            1e3 * median_seconds(value_and_gradient(f, X), 0 if args.quick else 1)
            for f in functions
        )
        gap = (functions[0](X) - functions[1](X)).abs().max().item()
        rows.append({"work": name, "ours": ours, "peer": peer, "speed-up": peer / ours, "gap": gap})
    show(f"Value and gradient at M = {size}, ms, and the largest gap in value", rows)


if __name__ == "__main__":
    main()

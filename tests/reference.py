"""Slow, obvious formulas on dense matrices. Nothing here imports the package."""

import torch


def gram(kernel, a, b=None):
    return kernel(a, a if b is None else b).to_dense()


def condition(mean, covariance, y, noise):
    """Moments of the last variables of a joint normal, given noisy values of the first ones."""
    q = y.shape[-1]
    noisy = covariance[..., :q, :q] + torch.diag_embed(noise * torch.ones_like(mean[..., :q]))
    gain = torch.linalg.solve(noisy, covariance[..., :q, q:]).mT
    shift = (gain @ (y - mean[..., :q]).unsqueeze(-1)).squeeze(-1)
    return mean[..., q:] + shift, covariance[..., q:, q:] - gain @ covariance[..., :q, q:]


def exact_gp(kernel, mean, x, y, noise, test):
    both = torch.cat([x, test])
    return condition(mean(both), gram(kernel, both), y, noise)


def sums(kernel, mean, z, x, y, noise):
    """The paper's c and C."""
    cross = gram(kernel, z, x)
    return (cross / noise) @ (y - mean(x)), (cross / noise) @ cross.mT


def from_sums(kernel, mean, z, c, C, test, jitter=0.0):
    prior = gram(kernel, z) + jitter * torch.eye(len(z)).to(z)
    cross = gram(kernel, z, test)
    explained = cross.mT @ (torch.linalg.solve(prior, cross) - torch.linalg.solve(prior + C, cross))
    return mean(test) + cross.mT @ torch.linalg.solve(prior + C, c), gram(kernel, test) - explained


def sgpr(kernel, mean, z, x, y, noise, test, jitter=0.0):
    return from_sums(kernel, mean, z, *sums(kernel, mean, z, x, y, noise), test, jitter)


def greedy_pivots(covariance, count, priority):
    chosen = []
    for _ in range(count):
        cross = covariance[chosen]
        residual = covariance - cross.mT @ torch.linalg.solve(cross[:, chosen], cross)
        score = residual.diagonal() * priority
        score[chosen] = -1
        chosen.append(int(score.argmax()))
    return chosen

"""The strategy's own variational distribution, and moving q(v) in and out of any distribution."""

from typing import Any
from weakref import WeakSet

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.optim import NGD
from gpytorch.variational import _VariationalDistribution
from linear_operator.operators import CholLinearOperator, TriangularLinearOperator
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .algebra import Moments
from .linalg import add_diagonal, cholesky, dot, invert_lower, reverse_cholesky


class OVCVariationalDistribution(_VariationalDistribution):
    """q(v) = N((I + C̃)⁻¹ c̃, (I + C̃)⁻¹), with I + C̃ = Rᵀ R and c̃ = Rᵀ R m.

    c̃ and C̃ grow as n / σ², far beyond the reach of Adam's unit-sized steps. So the optimiser sees
    them at unit scale: c̃ through m, and the lower-triangular R = diag(exp θ) (I + U) through one
    matrix with θ on its diagonal and U below. Zeros are the prior.

    Gradients are ordinary ones. `gpytorch.optim.NGD` takes exact natural steps in c̃ and C̃.
    """

    def __init__(self, num_inducing_points: int, batch_shape: tuple[int, ...] = ()) -> None:
        super().__init__(num_inducing_points, torch.Size(batch_shape))
        shape = (*batch_shape, num_inducing_points)
        self.variational_mean = nn.Parameter(torch.zeros(shape))
        self.raw_precision_root = nn.Parameter(torch.zeros(*shape, num_inducing_points))

    def forward(self) -> MultivariateNormal:
        _IN_USE.add(self)
        return as_normal(self.variational_mean, invert_lower(_decode(self.raw_precision_root)))

    def initialize_variational_distribution(self, prior_dist: MultivariateNormal) -> None:
        mean = prior_dist.mean
        self.variational_mean.data.copy_(mean + self.mean_init_std * torch.randn_like(mean))
        lower = prior_dist.lazy_covariance_matrix.cholesky().to_dense()
        self.raw_precision_root.data.copy_(encode_covariance_root(lower))

    def redirect_gradients(self, rate: float) -> None:
        """Replace `.grad`, so that a plain step of this size is a natural-gradient step."""
        mean, raw = self.variational_mean, self.raw_precision_root
        if mean.grad is None or raw.grad is None or rate == 0:
            return
        R = _decode(raw.detach().to(torch.float64))
        with torch.enable_grad():
            lower = invert_lower(R)
            S = (lower @ lower.mT).requires_grad_()
            encoded = encode_covariance_root(cholesky(S))
            (dS,) = torch.autograd.grad(encoded, S, raw.grad.to(torch.float64))
        # (I + C̃)′ = I + C̃ + 2ρ ∂L/∂S, and m′ = m - ρ S′ ∂L/∂m
        R = reverse_cholesky(R.mT @ R + rate * (dS + dS.mT))
        lower = invert_lower(R)
        mean.grad = dot(lower, dot(lower.mT, mean.grad.to(torch.float64))).to(mean.dtype)
        raw.grad = ((raw.detach() - _encode(R)) / rate).to(raw.dtype)


def _decode(raw: Tensor) -> Tensor:
    return raw.diagonal(dim1=-2, dim2=-1).exp().unsqueeze(-1) * add_diagonal(raw.tril(-1), 1.0)


def _encode(R: Tensor) -> Tensor:
    diagonal = R.diagonal(dim1=-2, dim2=-1)
    return add_diagonal(R.tril(-1) / diagonal.unsqueeze(-1), diagonal.abs().log())


def encode_covariance_root(lower: Tensor) -> Tensor:
    """The `raw_precision_root` of the covariance with this lower-triangular root."""
    return _encode(invert_lower(lower))


_IN_USE: "WeakSet[OVCVariationalDistribution]" = WeakSet()


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    # NGD is plain descent, and counts on `.grad` being a natural gradient. Adam and L-BFGS count
    # on the opposite. Only a hook can tell which optimiser is about to read it.
    if not isinstance(optimizer, NGD):
        return
    for group in optimizer.param_groups:
        stepped = {id(parameter) for parameter in group["params"]}
        for distribution in list(_IN_USE):
            if id(distribution.raw_precision_root) in stepped:
                distribution.redirect_gradients(group["lr"] * optimizer.num_data)


register_optimizer_step_pre_hook(_before_step)


def as_normal(mean: Tensor, lower: Tensor) -> MultivariateNormal:
    """N(mean, lower lowerᵀ) for a lower-triangular root."""
    return MultivariateNormal(mean, CholLinearOperator(TriangularLinearOperator(lower)))


def read_moments(q: torch.distributions.Distribution) -> Moments:
    """The float64 moments of what a variational distribution returns."""
    mean = q.mean.to(torch.float64)
    if not isinstance(q, MultivariateNormal):  # a point estimate
        return Moments(mean, mean.new_zeros(*mean.shape, mean.shape[-1]))
    root = q.lazy_covariance_matrix.root_decomposition(method="cholesky").root
    return Moments(mean, root.to_dense().to(torch.float64))


def write_moments(distribution: _VariationalDistribution, moments: Moments) -> None:
    """Set a distribution's parameters in place, from a lower-triangular root."""
    noise, distribution.mean_init_std = distribution.mean_init_std, 0.0
    try:
        distribution.initialize_variational_distribution(as_normal(*moments))
    finally:
        distribution.mean_init_std = noise


def from_stock_parameters(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """Our parameters from a stock distribution's. Anything unknown comes back unchanged."""
    values = {name: value.to(torch.float64) for name, value in parameters.items()}
    if "chol_variational_covar" in values:
        R = invert_lower(values["chol_variational_covar"].tril())
    elif "_variational_stddev" in values:
        R = torch.diag_embed(1 / values["_variational_stddev"])
    elif "natural_tril_mat" in values:
        R = values["natural_tril_mat"].tril()
    elif "natural_mat" in values:
        R = reverse_cholesky(-2 * values["natural_mat"])
    else:
        return parameters
    if "natural_vec" in values:
        lower = invert_lower(R)
        values["variational_mean"] = dot(lower, dot(lower.mT, values["natural_vec"]))
    dtype = next(iter(parameters.values())).dtype
    return {
        "variational_mean": values["variational_mean"].to(dtype),
        "raw_precision_root": _encode(R).to(dtype),
    }

"""Each part of a posterior covariance that is computed alone equals that part of the whole."""

import copy
import pickle

import pytest
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.acquisition.objective import LinearMCObjective, ScalarizedPosteriorTransform
from gpytorch.distributions import MultivariateNormal
from torch.distributions import kl_divergence
from torch.testing import assert_close

from gpml_ovc import IndependentOutputs
from gpml_ovc.ovc.covariance import Joint, Stack

from . import reference
from .cases import NOISE, UserGP, data, online_gp, rand, randn
from .devices import largest_tensor


@pytest.mark.parametrize("size", [12, 300])
@pytest.mark.parametrize("index", [slice(-3, None), slice(1, 8, 3), slice(1, None)])
@pytest.mark.parametrize("is_noisy", [False, True])
def test_rows_equal_the_dense_formulas(size, index, is_noisy):
    (x, y), test = data(20), rand(size, 2).requires_grad_()
    gp = online_gp(x[:15], y[:15]).condition_on_observations(
        x[15:], y[15:].expand(3, -1)[..., None]
    )
    _, expected = reference.exact_gp(gp.covar_module, gp.mean_module, x, y, NOISE, test)
    expected = (expected + is_noisy * NOISE * torch.eye(size).to(x))[index].expand(3, -1, -1)
    normal = gp.posterior(test, observation_noise=is_noisy).distribution
    actual = normal.lazy_covariance_matrix[..., index, :].to_dense()
    assert_close(actual, expected)
    weights = randn(*actual.shape)
    assert_close(*(torch.autograd.grad(rows, test, weights) for rows in (actual, expected)))


def test_a_strategys_rows_include_its_jitter():
    model = UserGP(rand(8, 2), jitter_val=1e-2).eval()
    model.variational_strategy.update(*data(100))
    normal = model(rand(2, 20, 2))
    assert_close(
        normal.lazy_covariance_matrix[..., 5:8, :].to_dense(), normal.covariance_matrix[:, 5:8]
    )


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("baseline", [20, 270])
@pytest.mark.parametrize("noise", [NOISE, 1e-6])
def test_noisy_improvement_from_rows_equals_that_from_the_whole_matrix(
    outputs, baseline, noise, monkeypatch
):
    (x, y), X = data(300, noise=noise), rand(4, 2, 2).requires_grad_()
    models = [online_gp(x, y, noise, inducing_points=30) for _ in range(outputs)]
    function = qLogNoisyExpectedImprovement(
        models[0] if outputs == 1 else IndependentOutputs(*models),
        x[:baseline] / 2,
        objective=LinearMCObjective(x.new_ones(outputs)),
        prune_baseline=False,
    )

    def value_and_gradient():
        value = function(X)
        return value, *torch.autograd.grad(value.sum(), X)

    ours = value_and_gradient()
    for kind in (Joint, Stack):
        monkeypatch.setattr(kind, "rows", lambda source, index: source.dense[..., index, :])
    assert_close(ours, value_and_gradient(), atol=1e-6, rtol=1e-6)


def test_a_few_rows_and_the_diagonal_never_form_the_whole_matrix():
    gp, x = online_gp(*data(10)), rand(200, 2)

    def read():
        normal = gp(x)
        return normal.lazy_covariance_matrix[-2:, :].to_dense(), gp.likelihood(normal).variance

    assert largest_tensor(read) < 200 * 200 * 8 / 4


@pytest.mark.parametrize("size", [6, 260])
@pytest.mark.parametrize("outputs", [1, 2])
def test_a_posterior_takes_gpytorchs_operations(size, outputs):
    models = [online_gp(*data(10)) for _ in range(outputs)]
    model, x = models[0] if outputs == 1 else IndependentOutputs(*models), rand(2, size, 2)

    def fresh():
        return model.posterior(x, observation_noise=True).distribution

    ours, vector = fresh(), randn(2, size * outputs, 1)
    dense = ours.covariance_matrix
    assert_close(fresh().lazy_covariance_matrix @ vector, dense @ vector)
    assert_close(fresh()[1].covariance_matrix, dense[1])
    assert_close((fresh() * 2).covariance_matrix, 4 * dense)
    assert_close(
        fresh().log_prob(ours.mean), MultivariateNormal(ours.loc, dense).log_prob(ours.loc)
    )
    assert_close(copy.copy(fresh().lazy_covariance_matrix).clone().to_dense(), dense)
    assert_close(kl_divergence(fresh(), ours), x.new_zeros(2), atol=1e-6, rtol=0)


def test_editing_a_variance_in_place_changes_no_later_read():
    posterior = online_gp(*data(10)).posterior(rand(4, 2))
    expected = posterior.variance.clone()
    posterior.variance.sqrt_()
    assert torch.equal(posterior.variance, expected)


def test_the_density_of_several_outputs_is_the_product_of_theirs():
    models, x, y = [online_gp(*data(10)) for _ in range(3)], rand(2, 4, 2), randn(2, 4, 3)
    normal = IndependentOutputs(*models).posterior(x, observation_noise=True).distribution
    parts = [model.posterior(x, observation_noise=True).distribution for model in models]
    expected = sum(part.log_prob(column) for part, column in zip(parts, y.unbind(-1), strict=True))
    assert_close(normal.log_prob(y), expected)
    assert_close(normal[1].log_prob(y[1]), expected[1])
    assert_close((normal + 1.0).log_prob(y + 1), expected)
    assert_close((normal * 2.0).variance, 4 * normal.variance)
    assert_close(normal.unsqueeze(-1).log_prob(y[:, None]), expected[:, None])
    assert_close(normal[:, 1:3].variance, normal.variance[:, 1:3])
    assert_close(normal[0, :, 1].covariance_matrix, parts[1].covariance_matrix[0])


def test_a_weighted_sum_of_outputs_forms_no_matrix_for_its_variance():
    model, x = IndependentOutputs(*(online_gp(*data(10)) for _ in range(2))), rand(600, 2)
    weights = x.new_tensor([2.0, -1.0])

    def variance():
        return model.posterior(
            x, posterior_transform=ScalarizedPosteriorTransform(weights)
        ).variance

    assert_close(variance()[:, 0], model.posterior(x).variance @ weights.square())
    assert largest_tensor(variance) < 600 * 600 * 8 / 4


@pytest.mark.parametrize("size", [5, 260])
def test_a_saved_covariance_is_whole(size):
    covariance = online_gp(*data(10)).posterior(rand(size, 2)).distribution.lazy_covariance_matrix
    twin = pickle.loads(pickle.dumps(covariance))
    assert twin.source is None
    assert_close(twin.to_dense(), covariance.to_dense())

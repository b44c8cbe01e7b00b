import pytest
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import GenericMCObjective, qKnowledgeGradient
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import SingleTaskGP
from botorch.models.transforms import Log, Normalize
from botorch.optim import optimize_acqf
from botorch.sampling import IIDNormalSampler, SobolQMCNormalSampler
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch.testing import assert_close

from gpml_ovc import OnlineVariationalGP, qOnlineKnowledgeGradient

from .cases import data, rand, randn

OPTIONS = {
    "plain": dict,
    "pending": lambda: {"X_pending": rand(2, 2), "current_value": rand(1)[0]},
    "minimise": lambda: {"posterior_transform": ScalarizedPosteriorTransform(-2 + rand(1), 3.0)},
    "objective": lambda: {
        "objective": GenericMCObjective(lambda y, X: y[..., 0].sin() - X[..., 0])
    },
    "sampler": lambda: {"sampler": IIDNormalSampler(torch.Size([8]))},
}


def stock(**options):
    x, y = data(20)
    return SingleTaskGP(x, 3 * y.exp().unsqueeze(-1), **options)


def sparse():
    return OnlineVariationalGP(*data(150), inducing_points=12).update(*data(5))


MODELS = {
    "exact": stock,
    "normalised": lambda: stock(input_transform=Normalize(2)),
    "known noise": lambda: stock(train_Yvar=rand(20, 1)),
    "log": lambda: stock(outcome_transform=Log(), covar_module=sparse().covar_module),
    "sparse": sparse,
    "conditioned": lambda: sparse().condition_on_observations(*data(2)),
}


def both(model, options=dict, seed=3):
    functions = []
    for kind in (qOnlineKnowledgeGradient, qKnowledgeGradient):
        torch.manual_seed(seed)
        functions.append(kind(model, 8, **options()))
    return functions


def assert_agree(functions, X):
    """Ours has BoTorch's value, and that value's slope. BoTorch's own gradient is no oracle."""
    ours, theirs = functions
    value, step = ours(X.requires_grad_()), 1e-6 * randn(*X.shape)
    assert_close(value, theirs(X), atol=1e-8, rtol=1e-8)
    slope = (torch.autograd.grad(value.sum(), X)[0] * step).sum()
    assert_close(slope, (theirs(X + step) - theirs(X - step)).sum() / 2, atol=1e-11, rtol=1e-4)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("model", MODELS)
def test_it_equals_botorchs_kg(model, options):
    if (model, options) == ("log", "minimise"):
        pytest.skip("BoTorch cannot scalarise a warped posterior")
    functions = both(MODELS[model](), OPTIONS[options])
    for shape in ((3, 2 + 8), (1 + 8,), (2, 3, 3 + 8)):
        assert_agree(functions, rand(*shape, 2))


def test_its_gradient_passes_finite_differences():
    function = qOnlineKnowledgeGradient(sparse(), 4, X_pending=rand(1, 2))
    assert torch.autograd.gradcheck(function, rand(2, 2 + 4, 2).requires_grad_())


def test_it_follows_a_model_that_changes():
    exact, online = stock(), sparse()
    pairs = both(exact), both(online)
    pairs[0][0](rand(9, 2))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(exact.likelihood, exact))
    online.update(*data(40)).fit(3)
    for functions in pairs:
        assert_agree(functions, rand(3, 9, 2))
    exact.set_train_data(targets=-exact.train_targets)
    assert_agree(pairs[0], rand(3, 9, 2))


def test_other_models_take_botorchs_path():
    x, y = data(10)
    model = SingleTaskGP(x, torch.stack([y, y.square()], dim=-1))
    weights = rand(2)
    functions = both(model, lambda: {"posterior_transform": ScalarizedPosteriorTransform(weights)})
    assert_agree(functions, rand(3, 9, 2))


def test_optimize_acqf_reaches_botorchs_value():
    model, results = stock(), []
    bounds = torch.stack([0 * rand(2), 1 + 0 * rand(2)])
    for function in both(model):
        torch.manual_seed(0)
        results.append(optimize_acqf(function, bounds, q=1, num_restarts=3, raw_samples=32))
    assert_close(*results, atol=1e-3, rtol=0)


def test_float32_gives_float64s_values():
    model, X = sparse(), rand(3, 9, 2)
    sampler = SobolQMCNormalSampler(torch.Size([8]))
    expected = qOnlineKnowledgeGradient(model, 8, sampler)(X).float()
    assert_close(qOnlineKnowledgeGradient(model.float(), 8, sampler)(X.float()), expected)


@pytest.mark.parametrize("weight", [1.0, -2.0])
@pytest.mark.parametrize("pending", [0, 2])
def test_pool_values_equal_quadrature(weight, pending):
    model, pool, X_pending = sparse(), rand(30, 2), rand(pending, 2)
    transform = ScalarizedPosteriorTransform(weight + 0 * rand(1))
    function = qOnlineKnowledgeGradient(model, posterior_transform=transform, X_pending=X_pending)
    choices = torch.cat([pool, model.train_inputs[0]])
    model = model.condition_on_observations(X_pending, model.posterior(X_pending).mean)
    posterior = model.posterior(choices).distribution
    deviation = model.posterior(pool, observation_noise=True).variance.sqrt()
    slopes, z = posterior.covariance_matrix[:30] / deviation, torch.linspace(-9, 9, 4001).to(pool)
    best = (weight * (posterior.mean + z[:, None, None] * slopes)).amax(-1).mT
    expected = torch.trapezoid(best * (-(z**2) / 2).exp(), z) / (2 * torch.pi) ** 0.5
    expected = expected - (weight * posterior.mean).max()
    assert expected.max() > 1e-4
    assert_close(function.evaluate_pool(pool), expected, atol=1e-7, rtol=1e-4)


def test_a_batch_from_a_pool_is_greedy_and_distinct():
    function, pool = qOnlineKnowledgeGradient(stock()), rand(40, 2)
    indices, gains = function.select_from_pool(pool.numpy(force=True), q=3)
    assert len(indices.unique()) == 3
    for i, index in enumerate(indices):
        function.set_X_pending(pool[indices[:i]])
        values = function.evaluate_pool(pool).index_fill(0, indices[:i], 0)
        assert_close((values.argmax(), values.max()), (index, gains[i]))
    with pytest.raises(ValueError, match="40"):
        function.select_from_pool(pool, q=41)


def test_candidates_without_inner_points_are_explained():
    with pytest.raises(ValueError, match="64 inner maximisers"):
        qOnlineKnowledgeGradient(sparse())(rand(3, 1, 2))

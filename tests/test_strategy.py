import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import variational
from gpytorch.distributions import MultivariateNormal
from torch.testing import assert_close

from gpml_ovc.ovc.training import Marginals

from . import reference
from .cases import NOISE, UserGP, assert_moments, data, moments, natural_step, rand, randn, train

CHOLESKY = variational.CholeskyVariationalDistribution
NATURAL = [
    variational.NaturalVariationalDistribution,
    variational.TrilNaturalVariationalDistribution,
]
STOCK = [CHOLESKY, variational.MeanFieldVariationalDistribution, *NATURAL]
DELTA = variational.DeltaVariationalDistribution


class DeepGP(UserGP):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        layers = torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Tanh(), torch.nn.Dropout()
        self.network = torch.nn.Sequential(*layers)
        self.mean_module = gpytorch.means.LinearMean(2)
        self.to(args[0])

    def forward(self, x):
        return super().forward(self.network(x.reshape(-1, 2)).view(x.shape))


class CompositeGP(UserGP):
    """Its covariance is not one kernel call."""

    def forward(self, x):
        covariance = self.covar_module(x) + self.covar_module(x.square()) * 0.5
        return MultivariateNormal(x.sum(-1), covariance.add_jitter(0.01))


class PeriodicGP(UserGP):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        periodic = gpytorch.kernels.PeriodicKernel(active_dims=[0])
        self.covar_module = (self.covar_module + periodic).to(args[0])


MODELS = [UserGP, DeepGP, CompositeGP, PeriodicGP]


def trained(kind=UserGP, distribution=CHOLESKY, **options):
    model, (x, y) = kind(rand(8, 2), distribution, **options), data(60)
    if distribution in NATURAL:
        return natural_step(model, x, y, lr=0.01)
    train(model, x, y, steps=10)
    return model


def dense_fantasy(model, x, y, test, noise=None):
    both = torch.cat([x, test.expand(*x.shape[:-2], -1, -1)], dim=-2)
    noise = model.likelihood.noise if noise is None else noise
    return reference.condition(*moments(model(both)), y, noise)


@pytest.mark.parametrize("distribution", [*STOCK, DELTA])
def test_training_is_unchanged_by_the_swap(distribution):
    torch.manual_seed(1)
    stock = trained(distribution=distribution, strategy=variational.VariationalStrategy)
    torch.manual_seed(1)
    ours = trained(distribution=distribution)
    assert_close(ours.state_dict(), stock.state_dict())
    test = rand(3, 5, 2)
    assert_moments(ours(test), stock(test), 1e-9)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    ("z_batch", "q_batch", "x_batch"),
    [((), (), ()), ((), (3,), ()), ((3,), (3,), ()), ((3,), (), ()), ((), (3,), (2, 1))],
)
@pytest.mark.parametrize(
    "distribution", [CHOLESKY, DELTA, variational.MeanFieldVariationalDistribution]
)
@pytest.mark.parametrize("rows", [5, 30])
def test_training_gradients_equal_the_stock_ones(
    kind, z_batch, q_batch, x_batch, distribution, rows
):
    z, x = rand(*z_batch, 8, 2), rand(*x_batch, rows, 2).requires_grad_()

    def results(**options):
        torch.manual_seed(1)
        model = kind(z, lambda size: distribution(size, torch.Size(q_batch)), **options)
        model(x)  # initialises q(u)
        for parameter in model.variational_strategy._variational_distribution.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        f = model(x)
        loss = (f.mean.sin() * f.variance).sum()
        gradients = torch.autograd.grad(loss, [x, *model.parameters()], allow_unused=True)
        return f.mean, f.variance, f.covariance_matrix, *gradients

    assert_close(results(), results(strategy=variational.VariationalStrategy))


def test_training_gradients_are_right_at_an_outputscale_of_zero():
    z, (x, y) = rand(8, 2), data(30)

    def gradient(**options):
        torch.manual_seed(1)
        model, free = UserGP(z, CHOLESKY, **options), gpytorch.constraints.Positive(transform=None)
        model.covar_module.register_constraint("raw_outputscale", free)
        model.covar_module.raw_outputscale.data.zero_()
        f = model(x)
        return torch.autograd.grad(
            f.mean @ y + f.variance.sum(), model.covar_module.raw_outputscale
        )

    assert_close(gradient(), gradient(strategy=variational.VariationalStrategy))


def test_training_has_second_derivatives():
    def marginals(cross, lower, mean, change):
        return Marginals.apply(cross, lower.tril(), mean, change + change.mT)

    tensors = randn(6, 3), rand(3, 3) + 1, randn(3), randn(3, 3)
    assert torch.autograd.gradgradcheck(marginals, [t.requires_grad_() for t in tensors])
    model = trained().train()
    assert torch.autograd.gradgradcheck(lambda x: model(x).variance, rand(9, 2).requires_grad_())


@pytest.mark.parametrize("kind", MODELS)
def test_eval_mode_gradients_equal_the_stock_ones(kind):
    stock, test = trained(kind, strategy=variational.VariationalStrategy), rand(5, 2)
    ours = kind(rand(8, 2), CHOLESKY).eval()
    ours.load_state_dict(stock.state_dict())
    for model in (stock, ours, ours):  # a second backward pass must work too
        model.zero_grad()
        output = model(test)
        (output.mean.sum() + output.variance.sum()).backward()
    assert_close(*({n: p.grad for n, p in m.named_parameters()} for m in (ours, stock)))


@pytest.mark.parametrize("saved", STOCK)
@pytest.mark.parametrize("same_distribution", [False, True])
def test_a_stock_checkpoint_of_another_size_predicts_the_same(saved, same_distribution):
    stock = trained(distribution=saved, strategy=variational.VariationalStrategy)
    ours, test = UserGP(rand(5, 2), saved if same_distribution else None).eval(), rand(300, 2)
    ours(test)
    ours.load_state_dict(stock.state_dict())
    assert_moments(ours(test), stock(test), 1e-9)
    assert_close(ours.likelihood(ours(test)).variance, stock.likelihood(stock(test)).variance)


def test_adam_trains_c_and_C_as_well_as_a_stock_distribution():
    z, (x, y) = rand(12, 2), data(500)
    ours, stock = (train(UserGP(z, q), x, y, steps=300) for q in (None, CHOLESKY))
    assert ours > stock - 0.02


@pytest.mark.parametrize("distribution", [None, NATURAL[0]])
def test_one_natural_step_gives_the_papers_c_and_C(distribution):
    z, (x, y) = rand(8, 2), data(100)
    model = natural_step(UserGP(z, distribution), x, y)
    strategy = model.variational_strategy
    expected = reference.sums(model.covar_module, model.mean_module, z, x, y, NOISE)
    assert_close((strategy.c, strategy.C), expected)


def test_partial_natural_steps_equal_gpytorchs():
    z, (x, y), test = rand(8, 2), data(100), rand(4, 2)
    ours, stock = UserGP(z), UserGP(z, NATURAL[0], variational.VariationalStrategy)
    for model in (ours, stock):
        model.variational_strategy._variational_distribution.mean_init_std = 0.0
        for _ in range(3):
            natural_step(model, x, y, lr=0.1)
    assert_moments(ours(test), stock(test))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("distribution", [None, *STOCK, DELTA])
def test_a_fantasy_equals_dense_conditioning(kind, distribution):
    model, (x, y), test = trained(kind, distribution), data(3), rand(5, 2)
    before = moments(model(test))
    fantasy = model.get_fantasy_model(x, y)
    assert type(fantasy) is kind
    assert_moments(fantasy(test), dense_fantasy(model, x, y, test))
    with torch.no_grad():
        assert_moments(fantasy(test), dense_fantasy(model, x, y, test))
    assert_moments(model(test), before, 0)


def test_an_indefinite_C_conditions_and_updates():
    model, (x, y), test = trained(learn_inducing_locations=False), data(3), rand(5, 2)
    strategy = model.variational_strategy
    strategy._variational_distribution.chol_variational_covar.data[-1, -1] = 3.0
    c, C = strategy.c, strategy.C
    assert torch.linalg.eigvalsh(C).min() < 0
    assert_moments(model.get_fantasy_model(x, y)(test), dense_fantasy(model, x, y, test))
    parts = model.covar_module, model.mean_module, strategy.inducing_points
    more_c, more_C = reference.sums(*parts, x, y, model.likelihood.noise)
    strategy.update(x, y)
    assert_close((strategy.c, strategy.C), (c + more_c, C + more_C))


@pytest.mark.parametrize("kind", MODELS)
def test_batched_and_nested_fantasies(kind):
    model, test = trained(kind), rand(5, 2)
    x1, y1, x2, y2 = rand(3, 2, 2), randn(4, 3, 2), rand(4, 3, 1, 2), randn(6, 4, 3, 1)
    fantasy = model.get_fantasy_model(x1, y1).get_fantasy_model(x2, y2)
    x = torch.cat([x1.expand(4, 3, 2, 2), x2], dim=-2)
    y = torch.cat([y1.expand(6, 4, 3, 2), y2], dim=-1)
    assert fantasy(test).batch_shape == (6, 4, 3)
    assert_moments(fantasy(test), dense_fantasy(model, x, y, test))


@pytest.mark.parametrize("kind", MODELS)
def test_fantasy_gradients_pass_finite_differences(kind):
    model = trained(kind)

    def predict(x, y, test):
        output = model.get_fantasy_model(x, y)(test)
        return output.mean, output.variance

    inputs = [t.requires_grad_() for t in (*data(2), rand(2, 2))]
    assert torch.autograd.gradcheck(predict, inputs)


def test_noise_and_likelihood_keywords_are_used():
    model, (x, y), test = trained(), data(3), rand(5, 2)
    other = gpytorch.likelihoods.GaussianLikelihood().to(x)
    per_row = rand(3)
    for keywords, noise in [
        ({"noise": 100}, 100),
        ({"noise": per_row}, per_row),
        ({"likelihood": other}, other.noise),
    ]:
        expected = dense_fantasy(model, x, y, test, noise)
        assert_moments(model.get_fantasy_model(x, y, **keywords)(test), expected)
        updated = copy.deepcopy(model)
        updated.variational_strategy.update(x, y, **keywords)
        assert_moments(updated(test), expected)
    del model.likelihood
    with pytest.raises(ValueError, match="likelihood= or noise="):
        model.get_fantasy_model(x, y)


@pytest.mark.parametrize("distribution", [None, *STOCK])
@pytest.mark.parametrize("size", [1, 7, 50])
def test_updates_with_fixed_points_give_batch_sgpr(distribution, size):
    z, (x, y), test = rand(8, 2), data(50), rand(5, 2)
    model = UserGP(z, distribution, learn_inducing_locations=False, jitter_val=0.0).eval()
    for rows in torch.randperm(50).split(size):
        model.variational_strategy.update(x[rows], y[rows])
    expected = reference.sgpr(model.covar_module, model.mean_module, z, x, y, NOISE, test)
    assert_moments(model(test), expected)
    restored = UserGP(z, distribution, learn_inducing_locations=False, jitter_val=0.0)
    restored.load_state_dict(model.state_dict())
    assert_moments(restored.eval()(test), expected)
    assert_moments(restored.train()(test), expected)


def test_an_untrained_model_is_exact_while_the_data_fit():
    (x, y), test = data(90), rand(5, 2)
    model = UserGP(rand(90, 2), jitter_val=0.0).eval()
    for rows in torch.arange(90).split(9):
        model(test)
        model.variational_strategy.update(x[rows], y[rows])
    assert_moments(
        model(test), reference.exact_gp(model.covar_module, model.mean_module, x, y, NOISE, test)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_single_updates_stay_bounded_with_the_right_variance(dtype):
    (x, y), test = data(350, d=1), rand(20, 1)
    model = UserGP(torch.linspace(0, 1, 16).unsqueeze(-1).to(x), jitter_val=1e-6)
    natural_step(model, x[:200], y[:200])
    mean, covariance = reference.exact_gp(model.covar_module, model.mean_module, x, y, NOISE, test)
    model.to(dtype)
    for i in range(200, 350):
        model.variational_strategy.update(x[i : i + 1].to(dtype), y[i : i + 1].to(dtype))
    assert sum(t.numel() for t in model.state_dict().values()) < 16 * 18 + 64 * 3 + 30
    output = model(test.to(dtype))
    assert_close(output.mean, mean.to(dtype), atol=0.02, rtol=0)
    assert_close(output.variance, covariance.diagonal().to(dtype), atol=1e-4, rtol=0.1)


def test_updates_move_points_keep_the_optimiser_and_freeze_feature_maps():
    model, (x, y) = trained(DeepGP), data(200)
    optimiser = torch.optim.Adam(model.parameters())
    parameters, statistics = list(model.parameters()), model.network[1].running_mean.clone()
    old_points, twin = model.variational_strategy.inducing_points.clone(), copy.deepcopy(model)
    model.train().variational_strategy.update(5 * x - 9, y)
    twin.variational_strategy.update(5 * x - 9, y)
    assert all(module.training for module in model.modules())
    assert_close(model.network[1].running_mean, statistics)
    assert_close(model.state_dict(), twin.state_dict())
    assert not torch.equal(model.variational_strategy.inducing_points, old_points)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    (-gpytorch.mlls.VariationalELBO(model.likelihood, model, 200)(model(x), y)).backward()
    optimiser.step()
    assert model.eval()(x).mean.isfinite().all()


def test_training_after_an_update_starts_from_all_the_rows():
    z, (x, y), test = rand(8, 2), data(20), rand(5, 2)
    model = UserGP(z, jitter_val=0.0, pivot_margin=1e9)
    model.variational_strategy.update(x, y)
    expected = reference.sgpr(model.covar_module, model.mean_module, z, x, y, NOISE, test)
    assert_moments(model.train()(test), expected)


def test_changing_the_inducing_points_carries_the_posterior_over():
    model, test = trained(jitter_val=1e-12), rand(5, 2)
    before, strategy = moments(model(test)), model.variational_strategy
    strategy.set_inducing_points(torch.cat([rand(4, 2), strategy.inducing_points.detach()]))
    assert strategy.inducing_points.shape == (12, 2)
    assert_moments(model.train().eval()(test), before)


def test_conditioned_models_survive_copying_saving_and_mode_changes():
    model, (x, y), test = trained(), data(3), rand(5, 2)
    fantasy = model.get_fantasy_model(x.requires_grad_(), y * 2)
    expected = moments(fantasy(test))
    file, restored = io.BytesIO(), UserGP(rand(4, 2), CHOLESKY).eval()
    torch.save(fantasy.state_dict(), file)
    file.seek(0)
    restored.load_state_dict(torch.load(file, weights_only=True))
    train(model, x.detach(), y, steps=2)
    for other in (restored, copy.deepcopy(fantasy), pickle.loads(pickle.dumps(fantasy))):
        assert_moments(other(test), expected)
    assert_moments(fantasy.train().eval()(test), expected)
    assert_close(fantasy.float()(test.float()).mean, expected[0].float(), atol=1e-2, rtol=0)


def test_an_edited_hyperparameter_is_noticed():
    stock, test = trained(strategy=variational.VariationalStrategy), rand(5, 2)
    ours = UserGP(rand(8, 2), CHOLESKY).eval()
    ours.load_state_dict(stock.state_dict())
    with torch.inference_mode():
        ours(test)
    ours(test.clone().requires_grad_()).mean.sum().backward()
    for model in (ours, stock):
        model.covar_module.base_kernel.lengthscale = 0.1
    assert_moments(ours(test), stock(test))


def test_dropped_fantasies_are_freed():
    model, watched = trained(), []
    for _ in range(20):
        fantasy = model.get_fantasy_model(rand(2, 2).requires_grad_(), randn(2))
        fantasy(rand(3, 2)).mean.sum()
        watched.append(weakref.ref(fantasy))
    del fantasy
    gc.collect()
    assert not any(ref() for ref in watched)


def test_a_batch_of_models_predicts_like_the_stock_strategy_and_conditions():
    def build(strategy):
        model = UserGP(rand(3, 8, 2), lambda m: CHOLESKY(m, torch.Size([3])), strategy)
        model.covar_module = gpytorch.kernels.RBFKernel(batch_shape=torch.Size([3])).to(rand(1))
        return model.eval()

    stock, (x, _), test = build(variational.VariationalStrategy), data(2), rand(5, 2)
    stock(test)
    for parameter in stock.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours, y = build(type(trained().variational_strategy)), randn(3, 2)
    ours.load_state_dict(stock.state_dict())
    assert_moments(ours(test), stock.train().eval()(test))
    assert_moments(ours.get_fantasy_model(x, y)(test), dense_fantasy(ours, x, y, test))


def test_a_forward_that_mixes_rows_predicts_as_before_and_refuses_to_condition():
    class Rescaling(UserGP):
        def forward(self, x):
            return super().forward((x - x.mean(0)) / x.std(0))

    stock, test = trained(Rescaling, strategy=variational.VariationalStrategy), rand(5, 2)
    ours = Rescaling(rand(8, 2), CHOLESKY).eval()
    ours.load_state_dict(stock.state_dict())
    assert_moments(ours(test), stock(test))
    with pytest.raises(ValueError, match="each row on its own"):
        ours.get_fantasy_model(*data(2))


def test_bad_input_changes_nothing_and_ordinary_input_works():
    model, (x, y), test = trained(), data(4), rand(5, 2)
    strategy, before = model.variational_strategy, copy.deepcopy(model.state_dict())
    broken = x.clone()
    broken[2, 1] = torch.nan
    for call in (strategy.update, model.get_fantasy_model):
        with pytest.raises(ValueError, match=r"inputs.*row 2"):
            call(broken, y)
        with pytest.raises(ValueError, match=r"noise.*row 1"):
            call(x, y, noise=[1, -1, 1, 1])
        with pytest.raises(ValueError, match=r"targets.*\(3,\)"):
            call(x, y[:3])
    strategy.update(x[:0], y[:0])
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    expected = dense_fantasy(model, x[1:], y[1:], test)
    strategy.update(x.numpy(force=True), np.array([np.nan, *y[1:].tolist()]))
    assert_moments(model(test), expected)


def test_a_point_estimate_refuses_updates():
    with pytest.raises(TypeError, match="Delta"):
        trained(distribution=DELTA).variational_strategy.update(*data(2))


def test_the_strategy_loads_without_botorch():
    code = "import sys, gpml_ovc; gpml_ovc.OVCVariationalStrategy; exit('botorch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd="src")


def test_float32_natural_parameters_lose_nothing_in_a_copy():
    (x, y), test = data(3000, d=1, noise=1e-4), rand(9, 1).float()
    model = UserGP(rand(30, 1).float(), NATURAL[0]).eval()
    model.covar_module.outputscale = 100.0
    model.variational_strategy.update(x, y, noise=1e-4)
    restored = UserGP(rand(30, 1).float(), NATURAL[0]).eval()
    restored.load_state_dict(model.state_dict())
    assert_close(restored(test).mean, model(test).mean, atol=1e-4, rtol=0)


def test_a_batch_of_float32_natural_parameters_updates_like_its_members():
    z, (x, y), test = rand(2, 10, 2).float(), data(50), rand(5, 2).float()
    batch = UserGP(z, lambda size: NATURAL[0](size, batch_shape=torch.Size([2]))).eval()
    batch.variational_strategy.update(x, torch.stack([y, -y]))
    member = UserGP(z[1], NATURAL[0], move_inducing_points=False).eval()
    member.variational_strategy.update(x, -y)
    assert_close(copy.deepcopy(batch)(test).mean[1], member(test).mean, atol=1e-4, rtol=0)

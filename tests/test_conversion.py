"""Stock models in unusual states, through `from_model` and the knowledge gradient."""

import pytest
import torch
from botorch.acquisition import qKnowledgeGradient
from botorch.exceptions import UnsupportedError
from botorch.models import SingleTaskGP, SingleTaskVariationalGP
from botorch.models.transforms.input import FilterFeatures, Normalize
from gpytorch.variational import NaturalVariationalDistribution
from torch.testing import assert_close

from gpml_ovc import OnlineVariationalGP, OVCVariationalStrategy, qOnlineKnowledgeGradient

from .cases import assert_moments, data, modules, natural_step, rand, signal


def variational(x, y, **options):
    return SingleTaskVariationalGP(
        x, y[:, None], inducing_points=rand(30, 2), **modules(), **options
    )


@pytest.mark.filterwarnings("ignore::botorch.exceptions.warnings.InputDataWarning")
def test_rows_that_only_q_knows_survive_a_change_of_hyperparameters():
    (x, y), test = data(2000), rand(100, 2)
    stock = variational(
        x[:20], y[:20] + 3, variational_distribution=NaturalVariationalDistribution(30)
    )
    stock.model.likelihood = stock.likelihood
    natural_step(stock.model, x, y + 3)
    gp = OnlineVariationalGP.from_model(stock)

    gp.mean_module.constant, gp.likelihood.noise = 3.0, 0.05
    assert (
        gp.posterior(test).mean[:, 0] - 3 - signal(test)
    ).abs().mean() < 0.15  # 20 rows give 0.3


def test_kg_follows_an_updated_strategy():
    (x, y), X = data(30), rand(2, 5, 2)
    stock = variational(x, y, variational_strategy=OVCVariationalStrategy).eval()
    function = qOnlineKnowledgeGradient(stock, 4)
    stock.model.variational_strategy.update(x[:5], y[:5] + 5, likelihood=stock.likelihood)
    assert_close(function(X), qOnlineKnowledgeGradient(stock, 4, function.sampler)(X))


def test_new_training_data_under_an_input_transform():
    (x, y), (new_x, new_y), X = data(10), data(14), rand(2, 5, 2)
    stock = SingleTaskGP(x, y[:, None], input_transform=Normalize(2)).eval()
    stock.set_train_data(stock.input_transform(new_x), new_y, strict=False)
    assert_moments(OnlineVariationalGP.from_model(stock).posterior(X), stock.posterior(X))
    ours = qOnlineKnowledgeGradient(stock, 4)
    assert_close(ours(X), qKnowledgeGradient(stock, 4, ours.sampler)(X))


@pytest.mark.filterwarnings("ignore:Using an input transform")
def test_what_cannot_be_converted_is_explained():
    x, y = data(30)
    with pytest.raises(UnsupportedError, match="cannot be undone"):
        OnlineVariationalGP.from_model(
            variational(x, y, input_transform=FilterFeatures(torch.arange(2)))
        )
    with pytest.raises(UnsupportedError, match="brings its own"):
        OnlineVariationalGP.from_model(variational(x, y), inducing_points=5)

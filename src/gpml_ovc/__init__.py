"""Streaming sparse Gaussian processes and fast look-ahead for GPyTorch and BoTorch.

Names load on first use. Importing botorch changes GPyTorch's global solver settings, so it is
imported only for the names that need it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .acquisition.active_learning import LevelSetLookahead as LevelSetLookahead
    from .acquisition.active_learning import qOnlineIntegratedVariance as qOnlineIntegratedVariance
    from .acquisition.knowledge_gradient import qOnlineKnowledgeGradient as qOnlineKnowledgeGradient
    from .acquisition.lookahead import qOnlineLookahead as qOnlineLookahead
    from .acquisition.maximizing import maximize as maximize
    from .acquisition.thompson import LookaheadThompsonSampling as LookaheadThompsonSampling
    from .acquisition.trust_region import TrustRegion as TrustRegion
    from .gpml.inducing import InducingTasks as InducingTasks
    from .gpml.kernel import TaskKernel as TaskKernel
    from .gpml.learner import GPML as GPML
    from .gpml.strategy import InducingTaskStrategy as InducingTaskStrategy
    from .gpml.tasks import Tasks as Tasks
    from .likelihoods import BinomialLikelihood as BinomialLikelihood
    from .likelihoods import LogPoissonLikelihood as LogPoissonLikelihood
    from .likelihoods import PairwiseLikelihood as PairwiseLikelihood
    from .models.online_gp import OnlineVariationalGP as OnlineVariationalGP
    from .models.outputs import IndependentOutputs as IndependentOutputs
    from .ovc.search import SiteError as SiteError
    from .ovc.strategy import OVCVariationalStrategy as OVCVariationalStrategy

_MODULES = {
    "qOnlineIntegratedVariance": ".acquisition.active_learning",
    "qOnlineLookahead": ".acquisition.lookahead",
    "LookaheadThompsonSampling": ".acquisition.thompson",
    "maximize": ".acquisition.maximizing",
    "TrustRegion": ".acquisition.trust_region",
    "LevelSetLookahead": ".acquisition.active_learning",
    "BinomialLikelihood": ".likelihoods",
    "LogPoissonLikelihood": ".likelihoods",
    "PairwiseLikelihood": ".likelihoods",
    "GPML": ".gpml.learner",
    "InducingTasks": ".gpml.inducing",
    "InducingTaskStrategy": ".gpml.strategy",
    "TaskKernel": ".gpml.kernel",
    "Tasks": ".gpml.tasks",
    "IndependentOutputs": ".models.outputs",
    "SiteError": ".ovc.search",
    "OVCVariationalStrategy": ".ovc.strategy",
    "OnlineVariationalGP": ".models.online_gp",
    "qOnlineKnowledgeGradient": ".acquisition.knowledge_gradient",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

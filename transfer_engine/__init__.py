"""Training on top of a backbone: distillation, tuning, adaptation, pretraining and diagnostics."""

from typing import TYPE_CHECKING

from embedstore.lazy import lazy_exports

if TYPE_CHECKING:
    from transfer_engine.adaptation.adapt import adapt
    from transfer_engine.adaptation.recipe import AdaptRecipe
    from transfer_engine.bundles.bundle import Bundle
    from transfer_engine.bundles.prediction import predict
    from transfer_engine.diagnostics.diagnose import Diagnosis, diagnose
    from transfer_engine.distillation.distill import distill
    from transfer_engine.distillation.forecast import Forecast
    from transfer_engine.distillation.recipe import Recipe
    from transfer_engine.pretraining.pretrain import Pretrained, PretrainRecipe, pretrain
    from transfer_engine.tuning.recipe import TuneRecipe
    from transfer_engine.tuning.tune import tune
    from turtle_engine.runs.label_tables import Prediction

__all__ = [
    "AdaptRecipe",
    "Bundle",
    "Diagnosis",
    "Forecast",
    "Prediction",
    "PretrainRecipe",
    "Pretrained",
    "Recipe",
    "TuneRecipe",
    "adapt",
    "diagnose",
    "distill",
    "predict",
    "pretrain",
    "tune",
]

__getattr__ = lazy_exports(
    __name__,
    AdaptRecipe="adaptation.recipe",
    Bundle="bundles.bundle",
    Diagnosis="diagnostics.diagnose",
    Forecast="distillation.forecast",
    Prediction="bundles.prediction",
    PretrainRecipe="pretraining.pretrain",
    Pretrained="pretraining.pretrain",
    Recipe="distillation.recipe",
    TuneRecipe="tuning.recipe",
    adapt="adaptation.adapt",
    diagnose="diagnostics.diagnose",
    distill="distillation.distill",
    predict="bundles.prediction",
    pretrain="pretraining.pretrain",
    tune="tuning.tune",
)

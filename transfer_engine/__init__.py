"""Training small models on top of cached features."""

from typing import TYPE_CHECKING

from embedstore.lazy import lazy_exports

if TYPE_CHECKING:
    from transfer_engine.bundles.bundle import Bundle
    from transfer_engine.bundles.prediction import predict
    from transfer_engine.diagnostics.diagnose import diagnose
    from transfer_engine.distillation.distill import distill
    from transfer_engine.distillation.forecast import Forecast
    from transfer_engine.distillation.recipe import Recipe

__all__ = ["Bundle", "Forecast", "Recipe", "diagnose", "distill", "predict"]

__getattr__ = lazy_exports(
    __name__,
    Bundle="bundles.bundle",
    Forecast="distillation.forecast",
    Recipe="distillation.recipe",
    diagnose="diagnostics.diagnose",
    distill="distillation.distill",
    predict="bundles.prediction",
)

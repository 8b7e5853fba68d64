"""Label discovery on cached features."""

from typing import TYPE_CHECKING

from embedstore.lazy import lazy_exports

if TYPE_CHECKING:
    from turtle_engine.estimator import Turtle
    from turtle_engine.paper import PaperRecipe
    from turtle_engine.runs.demo import demo
    from turtle_engine.runs.discovery import discover
    from turtle_engine.runs.evaluation import Evaluation, evaluate
    from turtle_engine.runs.jobs import JobsSummary, run_jobs
    from turtle_engine.runs.label_tables import Prediction
    from turtle_engine.runs.organizing import Organized, organize
    from turtle_engine.runs.prediction import predict
    from turtle_engine.runs.run import Run

__all__ = [
    "Evaluation",
    "JobsSummary",
    "Organized",
    "PaperRecipe",
    "Prediction",
    "Run",
    "Turtle",
    "demo",
    "discover",
    "evaluate",
    "organize",
    "predict",
    "run_jobs",
]

__getattr__ = lazy_exports(
    __name__,
    Evaluation="runs.evaluation",
    JobsSummary="runs.jobs",
    Organized="runs.organizing",
    PaperRecipe="paper",
    Prediction="runs.label_tables",
    Run="runs.run",
    Turtle="estimator",
    demo="runs.demo",
    discover="runs.discovery",
    evaluate="runs.evaluation",
    organize="runs.organizing",
    predict="runs.prediction",
    run_jobs="runs.jobs",
)

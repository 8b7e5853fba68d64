"""From a few labels, or a discovery run, to a model bundle."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from embedstore import Store
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_folder
from embedstore.store.store import Data, Model, as_list
from transfer_engine.bundles.bundle import ONNX, OUTPUT_KIND, Bundle
from transfer_engine.bundles.exporting import export_onnx
from transfer_engine.bundles.writing import Outcome, write_bundle
from transfer_engine.distillation.forecast import Forecast
from transfer_engine.distillation.inputs import Inputs
from transfer_engine.distillation.job import Job
from transfer_engine.distillation.recipe import BUDGETS, DEFAULT_STUDENT, Recipe, make_plan
from transfer_engine.distillation.sources import Sources
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.gathering import DEFAULT_VOID
from transfer_engine.examples.sizes import input_size
from transfer_engine.networks.students import StartingPoint
from transfer_engine.training.settings import refuse_to_replace
from transfer_engine.training.team import Team, joined
from turtle_engine import Run

LONG_TRAINING_STEPS = 500


def distill(
    out: str | Path,
    *,
    labelled: Data | None = None,
    transfer: Data | None = None,
    gallery: Data | None = None,
    transfer_size: int | None = None,
    from_run: str | Path | Run | None = None,
    test: Data | None = None,
    labels: str | Path | None = None,
    classes: str | Path | None = None,
    void: int | None = DEFAULT_VOID,
    models: Model | Sequence[Model] | None = None,
    recipe: Recipe | None = None,
    store: Store | None = None,
    on_forecast: Callable[[Forecast], None] | None = None,
) -> Bundle:
    """Trains a small model, and writes it to the folder `out`. After a kill, the same call goes on.

    The teacher is the run `from_run`, or a head on the cached features of `models`, fitted to `labelled`.
    The student learns from it on `transfer`, or on `transfer_size` images retrieved from `gallery`, or on
    the run's own. `test` is only ever scored. `labels` is a table to use in place of folder names.
    A folder with images/ and masks/ in it asks for segmentation: `classes` is then a file that names the
    values in turn, and `void` the value to ignore. `on_forecast` hears the cost before it is spent.
    """
    sources = Sources(
        labelled=labelled,
        transfer=transfer,
        gallery=gallery,
        transfer_size=transfer_size,
        from_run=from_run,
        test=test,
        labels=labels,
        classes=classes,
        void=void,
        models=models,
    )
    recipe, folder = recipe or Recipe(), user_path(out)
    sources.check(recipe)
    check_output_folder(folder, OUTPUT_KIND)
    refuse_to_replace(folder, [*as_list(models), recipe.student])
    store = store or Store()
    with joined(store.device) as team:
        job = team.leader_first(lambda: prepare(sources, recipe, folder, store, team))
        team.from_leader(lambda: on_forecast and on_forecast(job.forecast()))
        team.from_leader(lambda: _try_exporting(job))
        job.embed()
        job.train()
        return team.from_leader(lambda: finish(job))


def prepare(sources: Sources, recipe: Recipe, out: Path, store: Store, team: Team) -> Job:
    store = team.own_store(store)
    budget = BUDGETS[sources.task, team.device.type == "cpu"]
    start = StartingPoint.named(recipe.student or DEFAULT_STUDENT, recipe.is_pretrained, store)
    inputs = Inputs.gather(sources, recipe, budget.transfer_size, store)
    refuse_to_replace(out, inputs.spaces)  # a run or a dataset may have chosen them
    size = input_size(_trained_on(inputs), inputs.task, recipe.image_size, budget.longest_side)
    counts = len(inputs.labelled or ()), len(inputs.transfer or ())
    return Job(
        inputs,
        recipe,
        make_plan(recipe, inputs.task, budget, size, *counts, team.size),
        start,
        out,
        store,
        team,
    )


def finish(job: Job) -> Bundle:
    inputs = job.inputs
    shown = inputs.scored or replace(_trained_on(inputs), truth=None).sample(64)
    outcome = Outcome(
        blueprint=job.student.blueprint,
        network=job.student,
        classes=inputs.names,
        name_sources=inputs.run.name_sources if inputs.run else ["known"] * len(inputs.names),
        mask_values=inputs.mask_values,
        exam=job.exam(shown),
        scored_on=inputs.scored_on or "training images",
        spaces=job.teacher.spaces,
        record=job.record(),
        histories=job.histories,
        notes=inputs.notes,
        skipped=inputs.skipped,
    )
    return write_bundle(outcome, job.out, job.trainer)


def _try_exporting(job: Job) -> None:
    """Before a long training, not after it. The default student is known to export."""
    if job.recipe.student and job.student_steps >= LONG_TRAINING_STEPS:
        with tempfile.TemporaryDirectory() as folder:
            export_onnx(job.student, np.zeros((1, *job.plan.size, 3), np.uint8), Path(folder, ONNX))


def _trained_on(inputs: Inputs) -> Examples:
    examples = inputs.labelled or inputs.transfer
    assert examples is not None
    return examples

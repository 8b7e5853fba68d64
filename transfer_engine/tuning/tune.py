"""From labelled images and a backbone to a model bundle that holds only what was trained."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from embedstore import InputError, Space, Store
from embedstore.backbones.catalogue import preset_models
from embedstore.backbones.names import patch_space
from embedstore.backbones.networks import outline_of
from embedstore.backbones.tuned.record import TunedModel
from embedstore.backbones.tuned.tuners import make_tunable, takes_prompts
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_folder
from embedstore.store.store import Data, Model
from embedstore.views import WHOLE_IMAGE
from transfer_engine.bundles.bundle import OUTPUT_KIND, Bundle
from transfer_engine.bundles.writing import Outcome, write_bundle
from transfer_engine.examples.classes import Classes, class_numbers
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.gathering import (
    DEFAULT_VOID,
    NO_ACCURACY,
    Gathering,
    Labelling,
    a_fifth_of,
    described,
)
from transfer_engine.examples.sizes import input_size
from transfer_engine.networks.blueprint import Task
from transfer_engine.networks.students import StartingPoint
from transfer_engine.training.checkpoints import Checkpoints
from transfer_engine.training.frozen import Need
from transfer_engine.training.loop import Trainer
from transfer_engine.training.settings import refuse_to_replace
from transfer_engine.training.team import joined
from transfer_engine.tuning.job import Job
from transfer_engine.tuning.recipe import DEFAULT_SIDE, FOR_VITS, METHODS, TuneRecipe

LEAST_VALIDATED = {"classification": 10, "segmentation": 2}
LONGEST_MASK_SIDE = {True: 256, False: 512}  # by whether the device is a CPU


def tune(
    out: str | Path,
    *,
    labelled: Data,
    model: Model | None = None,
    test: Data | None = None,
    labels: str | Path | None = None,
    classes: str | Path | None = None,
    void: int | None = DEFAULT_VOID,
    recipe: TuneRecipe | None = None,
    onnx: bool = False,
    store: Store | None = None,
) -> Bundle:
    """Fits `model` and a head to `labelled`, and writes the folder `out`, which can then name a model.

    The data are as for `distill`. With `onnx` the whole network is exported too, frozen weights and all.
    After a kill, the same call goes on.
    """
    labelling = Labelling(labelled=labelled, test=test, labels=labels, classes=classes, void=void)
    recipe, folder, store, task = recipe or TuneRecipe(), user_path(out), store or Store(), labelling.task
    labelling.check_labels()
    check_output_folder(folder, OUTPUT_KIND)
    refuse_to_replace(folder, [model, recipe.side])
    with joined(store.device) as team:
        store = team.own_store(store)
        pooled = _pooled_space(model, task, recipe, store)
        methods = _methods(recipe, task, takes_prompts(outline_of(pooled)))
        for method in set(methods) - {"side"}:  # what the model cannot do is said before anything is embedded
            make_tunable(outline_of(pooled), TunedModel(pooled, recipe.tuning(method)))
        side = _side_network(recipe, store) if "side" in methods else None

        data = Gathering(store, pooled)
        team.leader_first(lambda: data.split(labelling))
        assert data.labelled is not None and data.labelled.truth is not None
        space = pooled
        if task == "segmentation":
            size = input_size(
                data.labelled, task, recipe.image_size, LONGEST_MASK_SIDE[team.device.type == "cpu"]
            )
            space = patch_space(pooled, size, store.layout)
        if side is not None:
            side = side.sized(space.network.preprocessing.size)
        record = {
            "data": described(labelled=data.labelled, scored=data.scored),
            "settings": asdict(recipe) | data.settings,
        }
        checkpoints = Checkpoints.of(
            folder, record, space=space.id, side=side and side.identity, team=[team.device.type, team.size]
        )
        trainer = Trainer(team, checkpoints, recipe.seed, store.on_progress)
        job = Job(task, space, data.labelled, data.scored, recipe, side, store, trainer, data.mirror)
        shown = data.scored or replace(data.labelled, truth=None).sample(64)
        for need in (job.need, Need(shown, [space], [WHOLE_IMAGE])):
            need.fill(store, team)

        trials = _try_each(job, methods, data) if len(methods) > 1 else {}
        method = max(methods, key=lambda method: trials.get(method, 0))
        network, names = job.train(method), data.labelled.truth.names
        if methods == ["linear"] and (recipe.epochs or recipe.rate):
            data.notes.append(
                "The method 'linear' fits its head in a way of its own, without --epochs or --rate."
            )
        plan = None if method == "linear" else asdict(job.schedule(method))
        outcome = Outcome(
            blueprint=job.blueprint(method),
            network=network,
            classes=names,
            name_sources=["known"] * len(names),
            mask_values=data.mask_values,
            exam=job.exam(network, shown),
            rival="frozen",
            scored_on=data.scored_on or "training images",
            spaces=[space],
            record=record
            | {
                "settings": {
                    "method": method,
                    "pretrained": space.network.weights,
                    "seed": recipe.seed,
                    "plan": plan,
                    **data.settings,
                }
            },
            figures={"trials": trials} if trials else {},
            histories=job.histories,
            notes=data.notes + [NO_ACCURACY] * (data.scored is None),
            skipped=data.skipped,
            onnx=onnx,
        )
        return team.from_leader(lambda: write_bundle(outcome, folder, trainer))


def _pooled_space(model: Model | None, task: Task, recipe: TuneRecipe, store: Store) -> Space:
    if task == "segmentation" and recipe.pool is not None:
        raise InputError("Masks are learnt from the patches, which are not pooled; leave out --pool.")
    model = model or preset_models()[-1 if task == "segmentation" else 0]
    size = f"@size={recipe.image_size}" if recipe.image_size and task == "classification" else ""
    suffix = size + ("" if recipe.pool in (None, "cls") else "@pool=mean")
    [space] = store.spaces_of(
        [f"{model.name if isinstance(model, Space) else model}{suffix}" if suffix else model]
    )
    if space.backbone is None or space.backbone.int8 or space.backbone.library == "tuned":
        raise InputError(
            f"'{space.name}' is imported, fast or tuned already; tune the model that it came from, "
            "or `embedstore adapt` a tuned one."
        )
    return space


def _side_network(recipe: TuneRecipe, store: Store) -> StartingPoint:
    return StartingPoint.named(
        recipe.side or DEFAULT_SIDE, True, store, "Name another --side, or another --method."
    )


def _methods(recipe: TuneRecipe, task: Task, is_vit: bool) -> list[str]:
    """`auto` leaves out the weaker prompts, and side-tuning unless a network is named for it."""
    if recipe.method == "auto":
        unfit = {"vpt-shallow", *(() if recipe.side else ["side"]), *(() if is_vit else FOR_VITS)}
        return [m for m in METHODS if m not in unfit and (m, task) != ("mlp", "segmentation")]
    method = recipe.method or ("vpt-deep" if is_vit else "partial")
    recipe.check_options(method)
    if (method, task) == ("mlp", "segmentation"):
        raise InputError("Masks always get a DeepLabV3 head; give --method linear to train that alone.")
    return [method]


def _try_each(job: Job, methods: list[str], data: Gathering) -> dict[str, float]:
    """Each method's score on a fifth of the labels, when trained on the rest. Test images play no part."""
    chosen = a_fifth_of(job.labelled)
    if chosen.sum() < LEAST_VALIDATED[job.task]:
        raise InputError(
            f"--method auto needs {LEAST_VALIDATED[job.task]} labels to spare, a fifth of each class, "
            f"and these give {chosen.sum()}; label more, or name a method."
        )
    rest = job.labelled[~chosen]
    copies = job.trainer.team.from_leader(lambda: data.copies(rest, job.labelled[chosen]))
    trial = replace(
        job,
        labelled=_each_class_kept(rest, copies),
        recipe=replace(job.recipe, views=len(job.need.views)),
        trial=True,
        histories=[],
    )
    figure, scores = "mean_iou" if job.task == "segmentation" else "accuracy", {}
    for method in methods:
        exam = trial.exam(trial.train(method), job.labelled[chosen])
        scores[method] = job.trainer.team.from_leader(partial(exam.validation, job.task))[figure]
    return scores


def _each_class_kept(examples: Examples, copies: np.ndarray) -> Examples:
    """Without the copies, but for those of a class that has nothing else."""
    groups = class_numbers(examples) if isinstance(examples.truth, Classes) else np.zeros(len(examples))
    return examples[~copies | ~np.isin(groups, groups[~copies])]

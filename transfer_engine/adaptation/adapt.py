"""From a model bundle and images of another domain to a bundle that suits them."""

import copy
import math
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from embedstore import InputError, Space, Store
from embedstore.backbones.tuning import BODY, TunedModel, Tuning
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_folder
from embedstore.store.store import Data
from embedstore.views import WHOLE_IMAGE
from transfer_engine.adaptation.inputs import Inputs, Sources
from transfer_engine.adaptation.recipe import AdaptRecipe
from transfer_engine.adaptation.ssfa import FixMatch
from transfer_engine.adaptation.stages import proxymix_stage, semi_supervised_stage
from transfer_engine.bundles.bundle import ONNX, OUTPUT_KIND, WEIGHTS, Bundle
from transfer_engine.bundles.writing import Outcome, write_bundle
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.feeds import feature_feeds, training_views, whole_images
from transfer_engine.examples.gathering import Gathering, described, gathering_pixels
from transfer_engine.examples.marking import Exam, answering
from transfer_engine.networks.blueprint import Blueprint, TunedBlueprint
from transfer_engine.networks.heads import PooledHead
from transfer_engine.networks.network import Network
from transfer_engine.networks.tuned import TunedNetwork
from transfer_engine.training.checkpoints import Checkpoints
from transfer_engine.training.frozen import Need
from transfer_engine.training.loop import Trainer
from transfer_engine.training.precision import training_dtype
from transfer_engine.training.team import joined

VALIDATION_IMAGES = 256

Model = Network | PooledHead


def adapt(
    bundle: str | Path | Bundle,
    out: str | Path,
    *,
    unlabelled: Data,
    labelled: Data | None = None,
    labels: str | Path | None = None,
    test: Data | None = None,
    test_labelled: Data | None = None,
    test_unseen: Data | None = None,
    recipe: AdaptRecipe | None = None,
    store: Store | None = None,
) -> Bundle:
    """Adapts a classifier to `unlabelled`, into the folder `out`. After a kill, the same call goes on.

    SSFA and FixMatch learn from `labelled` too, with the table `labels` in place of its folder names.
    `test` is like the unlabelled images, `test_labelled` like those that the model learnt from, and
    `test_unseen` like neither. They are only ever scored.
    """
    source, folder, recipe, store = (
        Bundle.open(bundle),
        user_path(out),
        recipe or AdaptRecipe(),
        store or Store(),
    )
    tests = {"unlabelled": test, "labelled": test_labelled, "unseen": test_unseen}
    sources = Sources(
        unlabelled, labelled, labels, {role: data for role, data in tests.items() if data is not None}
    )
    sources.check(recipe.method)
    on_features = _runs_on_features(source, recipe)
    if folder.resolve() == source.path.resolve():
        raise InputError("Adapting can make a model worse, so the source is kept; choose another --out.")
    check_output_folder(folder, OUTPUT_KIND)
    with joined(store.device) as team:
        store = team.own_store(store)
        model_name = str(source.path.absolute())
        with nullcontext(Gathering(store, model_name)) if on_features else gathering_pixels(store) as data:
            inputs = team.leader_first(lambda: Inputs.gather(sources, source.classes, data))
            blueprint, model = _model_to_adapt(source, on_features)
            before, images = copy.deepcopy(model.to(team.device)), len(inputs.unlabelled)
            pixels, is_pretrained = (
                None if on_features else math.prod(blueprint.size),
                source.settings["pretrained"],
            )
            schedule = recipe.schedule(
                images, pixels, bool(is_pretrained), team.device.type == "cpu", team.size
            )
            record = {
                "data": described(
                    unlabelled=inputs.unlabelled, labelled=inputs.labelled, scored=inputs.scored
                )
                | {"source": {"content": source.checksums[WEIGHTS]}},
                "settings": {name: value for name, value in asdict(recipe).items() if value is not None}
                | {
                    "on": "features" if on_features else "pixels",
                    "pretrained": is_pretrained,
                    "plan": asdict(schedule),
                },
            }
            trainer = Trainer(team, Checkpoints.of(folder, record), recipe.seed, store.on_progress)
            if inputs.labelled is None:
                (need := Need(inputs.unlabelled, data.spaces, training_views(recipe.views or 1))).fill(
                    store, team
                )
                stage = proxymix_stage(
                    model, need, recipe.proxies_for(images, blueprint.classes), schedule, trainer
                )
            else:
                assert isinstance(model, Network)
                stage = semi_supervised_stage(
                    model, inputs.labelled, inputs.unlabelled, recipe, schedule, trainer
                )
            adapted = stage.objective.average.module if isinstance(stage.objective, FixMatch) else model
            assert isinstance(adapted, Network | PooledHead)
            exam = partial(_exam, adapted, before, blueprint, data.spaces, team.device)
            validate = partial(exam(inputs.scored.sample(VALIDATION_IMAGES)).validation, "classification")
            history = trainer.train(replace(stage, validate=validate))

            def finish() -> Bundle:
                outcome = Outcome(
                    blueprint=blueprint,
                    network=adapted,
                    body=_body_of(source) if on_features else {},
                    classes=source.classes,
                    name_sources=source.name_sources,
                    mask_values=None,
                    exam=exam(inputs.scored),
                    rival="source",
                    scored_on=inputs.scored_on,
                    spaces=data.spaces,
                    record=record,
                    figures=_by_distribution({role: exam(test) for role, test in inputs.tests.items()}),
                    histories=[history],
                    notes=data.notes,
                    skipped=data.skipped,
                    onnx=ONNX in source.checksums,
                )
                return write_bundle(outcome, folder, trainer)

            return team.from_leader(finish)


def _runs_on_features(source: Bundle, recipe: AdaptRecipe) -> bool:
    plan = source.blueprint
    if plan.task != "classification":
        raise InputError(
            f"{source.path} draws masks, and only a classifier can be adapted; "
            "tune or distil on masks of the new images."
        )
    if isinstance(plan, Blueprint) and recipe.on == "features":
        raise InputError(
            f"{source.path} is a student, whose features are not cached; leave out --on features."
        )
    is_frozen = isinstance(plan, TunedBlueprint) and plan.model.tuning.method == "frozen"
    on_features = recipe.on == "features" or (recipe.on is None and is_frozen and recipe.method == "proxymix")
    if recipe.views is not None and not on_features:
        raise InputError("On pixels every view is a new one; --views goes with --on features.")
    return on_features


def _model_to_adapt(source: Bundle, on_features: bool) -> tuple[Blueprint | TunedBlueprint, Model]:
    """On pixels, what tuning trained goes on training, and a backbone that it left frozen trains whole."""
    plan = source.blueprint
    if isinstance(plan, Blueprint):
        return plan, source.network()
    head, plan = source.head(), replace(plan, bottleneck=True)
    assert isinstance(head, PooledHead)
    head.add_bottleneck()
    if on_features:
        return plan, head
    if plan.model.tuning.method == "frozen":
        plan = replace(plan, model=TunedModel(plan.model.base, Tuning("full")))
    network = TunedNetwork(plan, head)
    network.load_state_dict(network.state_dict() | _body_of(source))
    return plan, network


def _body_of(source: Bundle) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in load_file(source.file(WEIGHTS)).items() if name.startswith(BODY)}


def _exam(
    after: Model,
    before: Model,
    blueprint: Blueprint | TunedBlueprint,
    spaces: list[Space],
    device: torch.device,
    examples: Examples,
) -> Exam:
    feeds = feature_feeds(examples, spaces, [WHOLE_IMAGE]) or [
        whole_images(examples, blueprint.preprocessing)
    ]
    ours, theirs = (answering(m.logits, feeds, device, training_dtype(m, device)) for m in (after, before))
    return Exam(examples, ours, theirs, blueprint.classes, blueprint.size)


def _by_distribution(exams: dict[str, Exam]) -> dict[str, object]:
    rows = {
        role: exam.mark().figures("classification", "source") | {"images": len(exam.examples)}
        for role, exam in exams.items()
        if set(exams) != {"unlabelled"}
    }
    return {"distributions": rows} if rows else {}

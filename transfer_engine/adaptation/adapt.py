"""From a model bundle and images of another domain to a bundle that suits them."""

from contextlib import nullcontext
from pathlib import Path

from embedstore import InputError, Store
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_folder
from embedstore.store.store import Data
from transfer_engine.adaptation.inputs import Inputs, Sources
from transfer_engine.adaptation.job import Job
from transfer_engine.adaptation.recipe import AdaptRecipe
from transfer_engine.bundles.bundle import OUTPUT_KIND, Bundle
from transfer_engine.bundles.writing import write_bundle
from transfer_engine.examples.gathering import Gathering, gathering_pixels
from transfer_engine.networks.blueprint import Blueprint, TunedBlueprint
from transfer_engine.training.settings import refuse_to_replace
from transfer_engine.training.team import joined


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
    check_output_folder(folder, OUTPUT_KIND)
    refuse_to_replace(folder, [source.path])
    with joined(store.device) as team:
        store = team.own_store(store)
        in_its_space = nullcontext(Gathering(store, str(source.path.absolute())))
        with in_its_space if on_features else gathering_pixels(store) as data:
            data.mirror = source.settings.get("mirror", True)
            inputs = team.leader_first(lambda: Inputs.gather(sources, source.classes, data))
            job = Job(source, recipe, inputs, data, folder, team)
            adapted, history = job.train()
            return team.from_leader(lambda: write_bundle(job.outcome(adapted, history), folder, job.trainer))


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

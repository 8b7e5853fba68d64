"""Commands that train a backbone, or adapt a classifier."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import transfer_engine
from cli.commands.bundle_summary import is_leader, show_bundle
from cli.commands.training_options import (
    LABELLED_HELP,
    PANEL,
    BundleOut,
    Classes,
    ImageSize,
    Labels,
    Rate,
    StepSize,
    Test,
    Void,
    void_value,
)
from cli.help import Command
from cli.options import Data, Device, Json, Seed, StorePath, open_store
from cli.terminal import print_json, report_skipped, say, suggest

app = typer.Typer()


@app.command(cls=Command, rich_help_panel=PANEL)
def tune(
    labelled: Annotated[str, Option(metavar="DATA", help=LABELLED_HELP)],
    out: BundleOut,
    model: Annotated[
        str | None,
        Option(
            "--model",
            "-m",
            show_default="clip-vit-b32; for masks, dinov2-s",
            help="The backbone to start from.",
        ),
    ] = None,
    method: Annotated[
        str | None,
        Option(
            show_default="vpt-deep for a ViT, else partial",
            help="vpt-deep, vpt-shallow, linear, mlp, partial, bias, adapter, side, full, "
            "or auto to try them.",
        ),
    ] = None,
    test: Test = None,
    labels: Labels = None,
    classes: Classes = None,
    void: Void = "255",
    prompts: Annotated[
        int | None, Option(metavar="N", show_default="10", help="Prompts for each block.")
    ] = None,
    prompt_depth: Annotated[
        int | None, Option(metavar="N", show_default="all", help="The first blocks that get prompts.")
    ] = None,
    placement: Annotated[
        str | None, Option(show_default="prepend", help="prepend, add (to the patches) or pixels.")
    ] = None,
    pool: Annotated[
        str | None,
        Option(
            show_default="cls",
            help="What the head reads: cls, or the mean of the patches (mean), "
            "of the prompts (prompts) or of all.",
        ),
    ] = None,
    blocks: Annotated[
        int | None, Option(metavar="N", show_default="1", help="The last blocks that `partial` trains.")
    ] = None,
    layers: Annotated[int | None, Option(metavar="N", show_default="3", help="The layers of `mlp`.")] = None,
    reduction: Annotated[
        int | None,
        Option(metavar="N", show_default="64", help="How many times narrower an adapter is than its block."),
    ] = None,
    side: Annotated[
        str | None, Option(show_default="mobilenetv3_small_100", help="The timm model that `side` trains.")
    ] = None,
    image_size: ImageSize = None,
    views: Annotated[
        int | None, Option(metavar="N", help="Cached views of each image that the head is first fitted to.")
    ] = None,
    augment: Annotated[
        bool, Option(help="Whether to crop and mirror the images. Text and digits suit neither.")
    ] = True,
    epochs: Annotated[int | None, Option(metavar="N", help="Passes over the labels.")] = None,
    batch_size: StepSize = None,
    rate: Rate = None,
    onnx: Annotated[
        bool, Option("--onnx", help="Export the whole network too, frozen weights and all.")
    ] = False,
    seed: Seed = 0,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Fit a backbone to your labels, with prompts or in another way.

    embedstore tune --labelled labelled/ --model clip-vit-b32 --method vpt-deep --out tuned/

    Only what was trained is saved, and the folder is then a name for --model.
    After an interruption, the same command goes on where it was.
    """
    recipe = transfer_engine.TuneRecipe(
        method=method,
        prompts=prompts,
        prompt_depth=prompt_depth,
        placement=placement,
        pool=pool,
        blocks=blocks,
        layers=layers,
        reduction=reduction,
        side=side,
        image_size=image_size,
        augment=augment,
        views=views,
        epochs=epochs,
        batch_size=batch_size,
        rate=rate,
        seed=seed,
    )
    with open_store(store_path, device) as store:
        bundle = transfer_engine.tune(
            out,
            labelled=labelled,
            model=model,
            test=test,
            labels=labels,
            classes=classes,
            void=void_value(void),
            recipe=recipe,
            onnx=onnx,
            store=store,
        )
    show_bundle(bundle, as_json)


@app.command(cls=Command, rich_help_panel=PANEL)
def adapt(
    bundle: Annotated[
        Path, Argument(metavar="BUNDLE", help="A classifier that `distill`, `tune` or `adapt` wrote.")
    ],
    unlabelled: Annotated[str, Option(metavar="DATA", help="Images of the new domain.")],
    out: BundleOut,
    method: Annotated[str, Option(help="proxymix; or with --labelled, ssfa or fixmatch.")] = "proxymix",
    labelled: Annotated[str | None, Option(metavar="DATA", help="Labelled images, of any domain.")] = None,
    labels: Labels = None,
    test: Annotated[
        str | None, Option(metavar="DATA", help="Labelled images of the new domain, to score on.")
    ] = None,
    test_labelled: Annotated[
        str | None, Option(metavar="DATA", help="The same, of the domain that has the labels.")
    ] = None,
    test_unseen: Annotated[str | None, Option(metavar="DATA", help="The same, of a third domain.")] = None,
    on: Annotated[
        str | None,
        Option(
            show_default="features for ProxyMix on a frozen backbone",
            help="features, which trains the head from the cache, or pixels.",
        ),
    ] = None,
    proxies: Annotated[
        int | None, Option(metavar="N", help="Images that stand in for each class in ProxyMix.")
    ] = None,
    views: Annotated[
        int | None, Option(metavar="N", show_default="1", help="Cached views of each image, on features.")
    ] = None,
    task: Annotated[
        str | None, Option(show_default="rotation", help="SSFA's: rotation, contrastive or entropy.")
    ] = None,
    threshold: Annotated[
        float | None, Option(show_default="0.95", help="The confidence that a pseudo-label needs.")
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Passes over the unlabelled images.")] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Unlabelled images in one training step.")
    ] = None,
    rate: Rate = None,
    seed: Seed = 0,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Adapt a classifier to unlabelled images of another domain.

    embedstore adapt model/ --unlabelled webcam/ --out adapted/

    After an interruption, the same command goes on where it was.
    """
    recipe = transfer_engine.AdaptRecipe(
        method=method,
        on=on,
        proxies=proxies,
        views=views,
        task=task,
        threshold=threshold,
        epochs=epochs,
        batch_size=batch_size,
        rate=rate,
        seed=seed,
    )
    with open_store(store_path, device) as store:
        adapted = transfer_engine.adapt(
            bundle,
            out,
            unlabelled=unlabelled,
            labelled=labelled,
            labels=labels,
            test=test,
            test_labelled=test_labelled,
            test_unseen=test_unseen,
            recipe=recipe,
            store=store,
        )
    show_bundle(adapted, as_json)


@app.command(cls=Command, rich_help_panel=PANEL)
def pretrain(
    data: Data,
    out: Annotated[Path, Option(help="The folder for the backbone.")],
    contrastive: Annotated[
        float,
        Option(
            "--contrastive", "--lambda", help="That loss's share: 1 is contrastive alone, and 0 masked alone."
        ),
    ] = 0.2,
    student: Annotated[
        str | None, Option(show_default="vit_tiny_patch16_224", help="Any timm model, or its folder.")
    ] = None,
    pretrained: Annotated[bool, Option(help="Whether it starts from its published weights.")] = False,
    image_size: ImageSize = None,
    patch_size: Annotated[int | None, Option(metavar="N", help="The side of a ViT's patches.")] = None,
    depth: Annotated[int | None, Option(metavar="N", help="A ViT's blocks.")] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Passes over the images.")] = None,
    batch_size: StepSize = None,
    rate: Rate = None,
    seed: Seed = 0,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Train a backbone on your images, without labels.

    embedstore pretrain unlabelled/ --out backbone/

    The folder is then a name for --model and --student.
    After an interruption, the same command goes on where it was.
    """
    recipe = transfer_engine.PretrainRecipe(
        contrastive=contrastive,
        student=student,
        pretrained=pretrained,
        image_size=image_size,
        patch_size=patch_size,
        depth=depth,
        epochs=epochs,
        batch_size=batch_size,
        rate=rate,
        seed=seed,
    )
    with open_store(store_path, device) as store:
        result = transfer_engine.pretrain(data, out, recipe=recipe, store=store)
    if not is_leader():
        return
    skipped, [stage] = report_skipped(result.skipped), result.stages
    first, last = (stage["curves"]["loss"][end][1] for end in (0, -1))
    if as_json:
        record = {"data": result.data, "settings": result.settings}
        return print_json({"out": out, "loss": last} | record | {"skipped": skipped})
    say(
        f"In {stage['steps']:,} steps on {result.data['images']['images']:,} images, "
        f"the loss went from {first:.3f} to {last:.3f}."
    )
    say(f"Open {out / 'report.html'}.")
    suggest("diagnose", data, "--model", out)

"""Commands that find categories and put them to use."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import transfer_engine
import turtle_engine
from cli.help import Command
from cli.options import (
    DATA_HELP,
    BatchSize,
    Data,
    Device,
    Fast,
    Json,
    Models,
    Preset,
    Ray,
    RunFolder,
    Seed,
    StorePath,
    as_data,
    chosen_models,
    open_store,
)
from cli.terminal import (
    complain,
    describe_counts,
    flags,
    new_folder,
    print_json,
    print_table,
    report_skipped,
    say,
    suggest,
)
from embedstore.errors import InputError

if TYPE_CHECKING:
    from embedstore import Store
    from turtle_engine import Run
    from turtle_engine.runs.jobs import JobsSummary

PANEL = "Categories"
MAX_PRINTED_CLUSTERS = 20
app = typer.Typer()


@app.command(cls=Command, rich_help_panel=PANEL)
def discover(
    data: Annotated[str | None, Argument(metavar="[DATA]", help=DATA_HELP)] = None,
    out: Annotated[Path | None, Option(help="The run folder to write.")] = None,
    k: Annotated[
        str | None,
        Option("-k", "--clusters", metavar="K", show_default="estimated", help="The number of categories."),
    ] = None,
    labels: Annotated[
        Path | None, Option(help="A CSV, TSV or Parquet table of known labels: key, label.")
    ] = None,
    names: Annotated[Path | None, Option(help="Words to suggest cluster names from, one a line.")] = None,
    no_names: Annotated[bool, Option("--no-names", help="Number the clusters and suggest no names.")] = False,
    jobs: Annotated[Path | None, Option(help="A TOML file of many such jobs, in place of DATA.")] = None,
    solver: Annotated[
        str | None, Option(show_default="fast", help="fast, paper, or paper-grid (its 50 runs).")
    ] = None,
    steps: Annotated[
        int | None, Option(show_default="6000", help="Steps of each run of the paper's solver.")
    ] = None,
    models: Models = None,
    preset: Preset = None,
    fast: Fast = False,
    seed: Seed = 0,
    ray: Ray = None,
    batch_size: BatchSize = None,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Find the categories in a collection of images, with no labels needed.

    embedstore discover flowers/ -k 5 --out run/
    """
    if jobs is not None:
        per_job: dict[str, object] = {
            "DATA": data,
            "-k": k,
            "--labels": labels,
            "--names": names,
            "--no-names": no_names,
            "--seed": seed,
        }
        per_job |= {
            "--solver": solver,
            "--steps": steps,
            "--model": models,
            "--preset": preset,
            "--fast": fast,
        }
        if given := [name for name, value in per_job.items() if value]:
            raise InputError(
                f"--jobs and {given[0]} do not go together; put each job's settings in the file."
            )
        with open_store(store_path, device, batch_size, ray) as store:
            summary = turtle_engine.run_jobs(jobs, out, store=store)
        return _show_jobs(summary, as_json)
    if data is None or out is None:
        raise InputError("Give DATA and --out, as in: embedstore discover photos/ --out run/")
    if names and no_names:
        raise InputError("--names and --no-names do not go together; give only one.")
    if k not in (None, "auto") and not (k and k.isdecimal()):
        raise InputError(f"-k must be a whole number of 2 or more, not '{k}'; leave it out to estimate it.")

    with open_store(store_path, device, batch_size, ray) as store:
        run = turtle_engine.discover(
            data,
            out,
            n_clusters="auto" if k is None or k == "auto" else int(k),
            models=chosen_models(models, preset, fast),
            labels=labels,
            names=[] if no_names else names,
            solver=solver or "fast",
            steps=steps,
            seed=seed,
            store=store,
        )
    _show_run(run, store, as_json)


@app.command(cls=Command, rich_help_panel=PANEL)
def demo(
    out: Annotated[Path, Option(help="The run folder to write.")] = Path("demo-run"),
    images: Annotated[int, Option(help="How many of the 1,797 digits to use.")] = 600,
    models: Models = None,
    seed: Seed = 0,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Run `discover` on scikit-learn's handwritten digits, and score it against their labels."""
    with open_store(store_path, device) as store:
        run = turtle_engine.demo(out, images=images, models=models, seed=seed, store=store)
    _show_run(run, store, as_json)


@app.command(cls=Command, rich_help_panel=PANEL)
def predict(
    run: Annotated[Path, Argument(metavar="RUN|BUNDLE", help="A run folder or a model bundle.")],
    data: Data,
    out: Annotated[Path, Option(help="A .parquet or .csv file; for a segmentation model, a folder.")],
    batch_size: BatchSize = None,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Label new images with a run or a model bundle.

    embedstore predict run/ new-photos/ --out new-labels.parquet
    """
    from transfer_engine.bundles.bundle import is_bundle

    engine = transfer_engine if is_bundle(run) else turtle_engine
    with open_store(store_path, device, batch_size) as store:
        result = engine.predict(run, data, out, store=store)
    skipped = report_skipped(result.skipped)
    if as_json:
        return print_json(
            {"out": out, "images": len(result.labels), "failed": len(skipped), "skipped": skipped}
        )
    say(f"Labelled {len(result.labels):,} images in {out}.")
    with suppress(InputError):
        if engine is turtle_engine:  # only a store with the run's own images can serve it
            turtle_engine.Run.open(run).open_dataset(store)
        suggest("serve", run)


@app.command(cls=Command, rich_help_panel=PANEL)
def evaluate(
    run: RunFolder,
    labels: Annotated[
        Path | None, Option(show_default="folder names", help="A table of true labels: key, label.")
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Score a run against true labels, beside k-means, HUME, CLIP zero-shot and a linear probe.

    embedstore evaluate run/ --labels truth.csv
    """
    with open_store(store_path or turtle_engine.Run.open(run).store, device) as store:
        result = turtle_engine.evaluate(run, labels, seed=seed, store=store)
    for method, reason in result.skipped.items():
        complain(f"Left out {method}: {reason}")
    if as_json:
        return print_json(asdict(result))
    say(f"Against {result.scored_rows:,} true labels: {_describe_scores(asdict(result))}.")
    say(f"On {result.held_out_rows:,} of them, which the baselines were fitted without:")
    titles = {
        "turtle": "TURTLE, fitted again",
        "kmeans": "k-means",
        "hume": "HUME, short schedule",
        "zero_shot": "CLIP zero-shot (knows the class names)",
        "linear_probe": "linear probe (knows the labels)",
    }
    rows = {"this run": result.held_out} | {titles[name]: scores for name, scores in result.baselines.items()}
    print_table(
        ["method", "accuracy", "NMI", "ARI"], [[title, s.accuracy, s.nmi, s.ari] for title, s in rows.items()]
    )
    say("If the probe is far ahead of the run, a few labels in known.csv (key, label) will help.")
    _suggest_guided(turtle_engine.Run.open(run), store)


@app.command(cls=Command, rich_help_panel=PANEL)
def organize(
    run: RunFolder,
    out: Annotated[Path, Option(help="The folder to fill.")],
    copy: Annotated[bool, Option("--copy", help="Copy the images rather than link to them.")] = False,
    store_path: StorePath = None,
    as_json: Json = False,
) -> None:
    """Make one folder of links or copies per cluster. The originals stay as they are.

    embedstore organize run/ --out sorted/
    """
    with open_store(store_path or turtle_engine.Run.open(run).store) as store:
        result = turtle_engine.organize(run, out, copy=copy, store=store)
    skipped, images = report_skipped(result.skipped), sum(result.folders.values())
    if as_json:
        counts = {"images": images, "failed": len(skipped)}
        return print_json({"out": out} | counts | {"folders": result.folders, "skipped": skipped})
    say(f"Sorted {images:,} images into {len(result.folders):,} folders under {out}.")
    suggest("distill", "--from-run", run, "--out", new_folder("model"))


def _suggest_guided(run: "Run", store: "Store") -> None:
    """The same run with known labels, in a new folder beside it."""
    folder = run.path.resolve() if run.path.name in ("", "..") else run.path
    out = new_folder(f"{folder}-guided")
    options = flags(model=[space.name for space in run.spaces], labels="known.csv", out=out)
    suggest("discover", as_data(run.dataset["name"], store), "-k", run.n_clusters, *options)


def _show_run(run: "Run", store: "Store", as_json: bool) -> None:
    skipped = report_skipped(run.open_dataset(store).failures)
    for note in run.notes:
        complain(note)
    if as_json:
        return print_json(
            {"out": run.path} | run.to_json() | run.counts | (run.scores or {}) | {"skipped": skipped}
        )

    say(describe_counts(run.counts))
    if run.k_search:
        runners_up = ", ".join(map(str, run.k_search["runners_up"])) or "none"
        say(f"Estimated {run.n_clusters:,} categories (runners-up: {runners_up}).")
    largest = sorted(run.clusters, key=lambda cluster: -cluster.size)[:MAX_PRINTED_CLUSTERS]
    print_table(
        ["cluster", "name", "images"],
        [
            [c.cluster, f"{c.name} (suggested)" if c.name_source == "suggested" else c.name, c.size]
            for c in largest
        ],
    )
    if run.n_clusters > len(largest):
        say(f"... and {run.n_clusters - len(largest):,} smaller ones.")
    if run.scores:
        scored = f"{run.scores['scored_rows']:,} images' own labels or folder names"
        say(f"If {scored} are the classes: {_describe_scores(run.scores)}.")
    if run.counts["suspects"]:
        say(f"{run.counts['suspects']:,} known labels look wrong: see {run.path / 'suspects.csv'}.")
    say(f"Open {run.path / 'report.html'}.")
    suggest("organize", run.path, "--out", new_folder("sorted"))


def _show_jobs(summary: "JobsSummary", as_json: bool) -> None:
    broken = [job for job in summary.jobs if job.error]
    for job in broken:
        complain(f"{job.job}: {job.error}")
    if as_json:
        print_json(asdict(summary))
    else:
        print_table(
            ["job", "status", "images", "clusters", "confidence", "accuracy", "NMI"],
            [
                [j.job, j.status, j.images, j.clusters, j.mean_confidence, j.accuracy, j.nmi]
                for j in summary.jobs
            ],
        )
        say(f"The runs and summary.csv are in {summary.out}.")
    if broken:
        raise typer.Exit(2 if all(job.status == "refused" for job in broken) else 1)


def _describe_scores(scores: dict[str, float]) -> str:
    return (
        "accuracy {accuracy:.1%} "
        "({confident_half_accuracy:.1%} on the more confident half), NMI {nmi:.3f}, ARI {ari:.3f}"
    ).format(**scores)

"""The report of a diagnosis."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from embedstore.arrays import evenly
from embedstore.reports.charts import LineChart
from embedstore.reports.pages import render
from embedstore.reports.thumbnails import data_url
from embedstore.views import WHOLE_IMAGE
from transfer_engine.diagnostics.examining import Findings
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.reading import read_views

MAPPED_DEPTHS = 6
MAP_SIDE = 160

# By section: a curve's name, its title, what it runs over, and how to read it.
CHARTS = {
    "What a linear probe finds": [
        (
            "probe_mean",
            "Accuracy from the mean patch",
            "layer",
            "Each image is scored by a probe that did not see it.",
        ),
        ("probe_cls", "Accuracy from the class token", "layer", "Often weak until the last layers."),
    ],
    "Attention": [
        ("distance", "Distance, in pixels", "layer", "How far a patch looks."),
        (
            "information",
            "Normalised mutual information",
            "layer",
            "Near 0, all patches look at the same places.",
        ),
    ],
    "Cosine similarity": [
        ("head_similarity", "Across heads", "layer", "Each head has axes of its own, so expect it near 0."),
        ("depth_similarity", "Before and after attention", "layer", "High where attention changes little."),
        ("token_similarity", "Across tokens", "layer", "High where patches have lost what tells them apart."),
    ],
    "Frequencies": [
        (
            "fourier",
            "Relative log amplitude",
            "layer",
            "Of the highest frequency. Nearer 0, fine detail is kept.",
        ),
        ("fourier_last", "The same, in the last layer", "cycles across the image", "From coarse to fine."),
        ("noise_drop", "Accuracy lost to band noise", "frequency, in π", "Of a probe on the usual output."),
        (
            "noise_cosine",
            "Cosine under band noise",
            "frequency, in π",
            "Between the vectors with and without it.",
        ),
    ],
    "Singular values": [
        (
            "token_spectrum",
            "Among an image's tokens",
            "layer",
            "Mean log, less the largest. Higher is more varied.",
        ),
        ("token_spectrum_last", "The same, in the last layer", "rank", "A steep fall means few directions."),
        ("image_spectrum", "Among images", "layer", "Mean log, less the largest. Higher is more varied."),
        ("image_spectrum_last", "The same, in the last layer", "rank", "A steep fall means few directions."),
    ],
}


def render_report(
    examples: Examples, findings: Sequence[Findings], recommended: str | None, advice: str
) -> str:
    sections = {
        section: [
            (title, hint, LineChart.of(curves, across))
            for name, title, across, hint in charts
            if (
                curves := {found.space.name: found.curves[name] for found in findings if name in found.curves}
            )
        ]
        for section, charts in CHARTS.items()
    }
    return render(
        "transfer_engine.diagnostics",
        "report.html.jinja",
        {},
        examples=examples,
        findings=findings,
        sections=sections,
        maps={found.space.name: _maps(examples, found) for found in findings},
        recommended=recommended,
        advice=advice,
    )


def _maps(examples: Examples, found: Findings) -> list[dict[str, str]]:
    """For a few images, each dimmed but for where its central patch looks."""
    depths, strips = np.array(list(found.maps))[evenly(len(found.maps), MAPPED_DEPTHS)].tolist(), []
    for number, row in enumerate(examples.rows[: len(found.maps[1])].tolist()):
        pixels = read_views(examples.dataset, row, [WHOLE_IMAGE], found.space.network.preprocessing)[0]
        image = Image.fromarray(pixels).resize((MAP_SIDE, MAP_SIDE))
        strip, dark = {"image": data_url(image)}, image.point(lambda level: level // 6)
        for depth in depths:
            weights = found.maps[depth][number]
            mask = Image.fromarray((255 * weights / weights.max()).astype(np.uint8))
            lit = Image.blend(image, Image.new("RGB", image.size, "gold"), 0.4)
            strip[f"layer {depth}"] = data_url(
                Image.composite(lit, dark, mask.resize(image.size, Image.Resampling.NEAREST))
            )
        strips.append(strip)
    return strips

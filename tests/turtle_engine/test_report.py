import shutil
from pathlib import Path

import numpy as np
from sklearn.datasets import make_blobs

from turtle_engine import discover
from turtle_engine.report import charts, page

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;"


def test_the_report_shows_everything_offline_and_names_stay_text(browser, photos, paint, tiny_vit):
    (photos / "red").rename(photos / MARKUP)
    (photos / f"{MARKUP}.jpg").touch()
    run = discover(photos.rename(photos.with_name("<b>photos")), "run", n_clusters=3, models=tiny_vit)
    alone = Path(shutil.copy(run.path / "report.html", "alone.html")).resolve()

    tab = browser.new_context(offline=True, viewport={"width": 390, "height": 800}).new_page()
    requests = []
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(alone.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
    assert tab.locator(".cluster").count() == 3
    assert tab.locator(".sizes b").all_inner_texts() == ["12"] * 3
    assert tab.locator("#map circle").count() == 36
    assert tab.locator("#confusion .cell").all_text_contents() == ["12"] * 3
    assert (tab.locator(".typical img").count(), tab.locator(".unsure img").count()) == (18, 12)
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")

    assert tab.locator("[onerror]").count() == 0
    assert tab.locator("#skipped code").inner_text() == f"{MARKUP}.jpg"
    assert any(image.get_attribute("alt").startswith(MARKUP) for image in tab.locator("img").all())


def test_least_certain_images_are_those_of_lowest_confidence(photos, tiny_vit):
    run = discover(photos, "run", n_clusters=3, models=tiny_vit)
    rows = sorted(run.labels().to_pylist(), key=lambda row: row["confidence"])
    least = [row["key"] for row in rows if row["cluster"] == 0][:4]
    card = (run.path / "report.html").read_text().partition('id="cluster-0"')[2].partition("</section>")[0]
    assert all(key in card.partition("Least certain")[2] for key in least)


def test_the_report_does_not_grow_with_the_data(store, monkeypatch):
    monkeypatch.setattr(charts, "MAP_POINTS", 200)
    sizes = []
    for rows in (400, 4000):
        np.save("rows.npy", make_blobs(rows, 16, centers=4, random_state=0)[0])
        dataset = store.import_vectors("rows.npy", name=f"n{rows}", space="mine")
        sizes.append((discover(dataset, dataset.name, n_clusters=4).path / "report.html").stat().st_size)
    assert sizes[1] < 1.05 * sizes[0]


def test_a_cluster_in_several_parts_is_named_on_the_largest():
    positions = make_blobs(
        [30, 25, 20], centers=[(0.1, 0.9), (0.9, 0.1), (0.9, 0.9)], cluster_std=0.02, random_state=0
    )[0]
    np.testing.assert_allclose(charts.thickest_place(positions), (0.1, 0.9), atol=0.03)


def test_many_clusters_share_a_fixed_number_of_pictures(photos, tiny_vit, monkeypatch):
    monkeypatch.setattr(page, "MAX_THUMBNAILS", 15)
    report = (discover(photos, "run", n_clusters=9, models=tiny_vit).path / "report.html").read_text()
    assert 5 <= report.count("<img") <= 15 and "The 5 largest clusters are pictured" in report

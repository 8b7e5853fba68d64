import shutil
from pathlib import Path

import pytest

from retrieval import dedup, search, transfer_set

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;"


def searched(photos, model):
    search(photos, text=MARKUP, key=f"{MARKUP}.png", model=model, k=3, out="report.html")
    return "report.html", 7


def deduplicated(photos, model):
    dedup(photos, model=model, out="found")
    return "found/report.html", 2


def retrieved(photos, model):
    transfer_set(photos / "one", photos, 2, "set", model=model, crops=2, report="report.html")
    return "report.html", 3


@pytest.mark.parametrize("make", [searched, deduplicated, retrieved])
def test_a_report_opens_offline_on_a_phone_and_names_stay_text(browser, photos, paint, tiny_clip, make):
    shutil.copy(paint(photos / "one" / f"{MARKUP}.png", "red", 50), photos)
    file, pictures = make(photos, tiny_clip)
    tab = browser.new_context(offline=True, viewport={"width": 390, "height": 800}).new_page()
    tab.goto(Path(file).resolve().as_uri())
    assert MARKUP in tab.locator("body").text_content()
    assert tab.evaluate("[...document.images].map(image => image.naturalWidth)") == [112] * pictures
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")

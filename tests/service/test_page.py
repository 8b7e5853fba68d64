import base64
from pathlib import Path

from playwright.sync_api import expect

from turtle_engine import discover

MARKUP = "<img src=x onerror=alert(1)>"
TOKEN = "0123456789abcdef"
DROP = """data => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.from(atob(data), c => c.charCodeAt(0))], "dropped.png"));
  dispatchEvent(new DragEvent("drop", { dataTransfer }));
}"""


def test_searching_and_reviewing_in_a_browser(serve, browser, photos, tiny_clip):
    Path(photos, "red/r00.png").rename(photos / f"red/{MARKUP}.png")
    discover(photos, "run", n_clusters=3, models=tiny_clip, names=[])
    server, page, faults = (
        serve("run", "--token", TOKEN),
        browser.new_page(viewport={"width": 390, "height": 800}),
        [],
    )
    page.on("pageerror", lambda error: faults.append(error))
    page.on(
        "request",
        lambda request: request.url.startswith((server.url, "blob:", "data:")) or faults.append(request.url),
    )
    page.on(
        "console", lambda message: "Content Security Policy" in message.text and faults.append(message.text)
    )
    expect.set_options(timeout=90_000)
    tiles, cards = page.locator(".tile"), page.locator(".card")

    def press(name, answer=None):
        page.get_by_role("button", name=name, exact=True).click()
        if answer is not None:
            type_in(answer)

    def type_in(answer):
        page.locator("dialog input").fill(answer)
        page.keyboard.press("Enter")

    page.goto(server.url)
    type_in(TOKEN)
    expect(tiles).to_have_count(36)
    expect(tiles.first.locator("img")).not_to_have_js_property("naturalWidth", 0)
    tiles.filter(has_text=MARKUP).click()
    expect(tiles.first).to_have_text(f"1.00 · red/{MARKUP}.png")
    page.evaluate(DROP, base64.b64encode(Path(photos, "blue/b04.png").read_bytes()).decode())
    expect(tiles.first).to_have_text("1.00 · blue/b04.png")
    page.get_by_label("Text").fill("a heron")
    page.get_by_label("Filter").fill("label=green")
    press("Search")
    expect(tiles).to_have_count(12)

    page.get_by_role("link", name="Review").click()
    expect(page.locator("circle")).to_have_count(36)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    cards.first.click()
    press("Rename…", MARKUP)
    expect(page.locator("h1")).to_have_text(MARKUP)
    tiles.first.click()
    press("Move to…", "cluster 1")
    expect(tiles).to_have_count(11)
    press("Merge…", "nothing")
    expect(page.get_by_role("alert")).to_contain_text("no cluster 'nothing'")
    page.get_by_role("alert").click()
    press("Merge…", "cluster 2")
    expect(tiles).to_have_count(23)
    press("Split")
    expect(cards).to_have_count(3)
    press("Undo")
    expect(cards).to_have_count(2)
    press("Refit")
    expect(page.get_by_label("Run")).to_have_value("photos-1")
    with page.expect_download() as download:
        press("Download labels")
    saved = Path(download.value.path()).read_text()
    assert saved.count("\n") == 37 and saved.count('"cluster 2"') == 23

    page.goto(f"{server.url}/docs")
    expect(page.get_by_text("/v1/lookup")).to_be_visible()
    assert not faults

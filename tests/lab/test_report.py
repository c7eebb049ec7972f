import shutil

import pytest

HOSTILE = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 2'><!-- $data ab ab ab"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def report(lab):
    lab.ask([{"id": HOSTILE, "category": f"={HOSTILE}", "prompt": HOSTILE}, {"prompt": "ab ab ab ab"}])
    lab.bench("--draft", "lookup", "--budget", "4", "--max-new-tokens", "64")
    return lab.out / "report.html"


def test_users_text_is_neither_markup_nor_a_formula(lab, report):
    page = report.read_text(encoding="utf-8")
    assert (page.count("<script"), page.count("</script>"), page.count("<img"), page.count("<!--")) == (2, 2, 0, 0)
    assert ",'=</script>" in (lab.out / "results.csv").read_text()


@pytest.mark.slow
def test_in_a_browser_tokens_are_coloured_and_a_click_shows_the_tree(lab, report):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    answer = lab.lines("journal.jsonl")[2]["turns"][0]["answers"]["lookup @4"]
    number, step = next((number, step) for number, step in enumerate(answer["steps"], 1) if step["path"])
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=FLAGS).new_page()
        errors, fetched = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(report.as_uri())

        assert page.text_content("#prompt") == HOSTILE
        assert (page.evaluate("window.ran"), page.locator("img").count()) == (None, 0)
        assert "identical" in page.text_content("#verdict")
        assert page.locator("#speedup rect").count() == 3  # two tasks, and overall
        assert page.locator("#depth circle").count() > 0 and page.locator("#cost circle").count() > 10

        assert page.text_content("#answer") == "".join(answer["pieces"])
        guessed = page.locator("#answer [data-source=lookup]")
        assert guessed.count() == sum(len(each["path"]) for each in answer["steps"])
        assert guessed.first.evaluate("span => getComputedStyle(span).backgroundColor") != "rgba(0, 0, 0, 0)"
        guessed.first.dispatch_event("click")  # a random model's token may have no width to aim at
        assert page.text_content("#tree p").startswith(f"Step {number}:")
        assert page.locator("#tree .accepted").count() == len(step["path"])
        assert page.locator("#tree .accepted, #tree .rejected").count() == len(step["tokens"])
        page.press("#answer", "ArrowRight")
        assert page.text_content("#tree p").startswith(f"Step {number + 1}:")

        page.select_option("#side", label="none")
        page.select_option("#turn", "1")
        assert (guessed.count(), page.text_content("#prompt")) == (0, "ab ab ab ab")
        assert (errors, fetched) == ([], [report.as_uri()])

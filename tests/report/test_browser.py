"""The page, in real headless Chromium."""

import shutil
import time

import pytest
from PIL import Image

from tests.report.fake_run import HOSTILE, group, rollout, write_run

playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
expect = playwright.expect

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="There is no chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def view(browser, cli):
    """Opens what `covey view` writes. Any error or any request for another file fails the test."""
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: "view.html" in request.url or problems.append(request.url))

    def open_page(*runs):
        status, out, page.notes = cli("view", *runs)
        assert status == 0
        page.goto(f"file://{out.strip()}")
        return page

    yield open_page
    page.close()
    assert problems == []


def test_text_from_models_and_users_stays_text(view, tmp_path):
    pieces = [{"text": HOSTILE, "forced": HOSTILE}]
    rollouts = [
        rollout(HOSTILE, notes={HOSTILE: HOSTILE}, failure=HOSTILE, rewards={HOSTILE: 1}),
        rollout("", pieces=pieces),
    ]
    config = "report: {run_name: '</script><img src=x onerror=\"window.attacked=1\">'}"
    hostile = group(1, HOSTILE, rollouts, HOSTILE, HOSTILE, stage=HOSTILE)
    runs = [write_run(tmp_path / "a", [hostile], config), write_run(tmp_path / "b", [group(1, 0)])]

    page = view(*runs)
    page.fill("[name=search]", "<img src")

    tag = '</script><img src=x onerror="window.attacked=1">'
    expect(page.locator(".rollout .forced")).to_contain_text(f"{tag}<!--<script>␛[2J")
    expect(page.locator(".u-legend").first).to_contain_text(tag)
    expect(page.locator(".prompt mark").first).to_have_text("<img src")
    assert page.locator("img").count() == 0
    assert page.evaluate("window.attacked") is None


def test_curves_overlay_runs_and_give_intervals(view, tmp_path):
    evals = [{"stage": "rl", "step": n, "score": 0.5, "low": 0.25, "high": 0.75, "n": 16} for n in (0, 3)]
    runs = [
        write_run(tmp_path / name, [group(step, 0) for step in range(1, last + 1)], evals=evals)
        for name, last in (("long", 9), ("short", 3))
    ]

    page = view(*runs)

    titles = [title.split(",")[0] for title in page.locator("#curves h3").all_text_contents()]
    assert titles == ["Reward", "Evaluation", "Reward parts", "Length", "Entropy", "KL", "Log-probability gap"]
    reward, score = page.locator(".chart").nth(0), page.locator(".chart").nth(1)
    expect(reward.locator(".u-series")).to_have_text(["step9", "long0.9", "short0.3"])
    expect(score).to_contain_text("0.5 (0.25 to 0.75)")
    page.fill("#smoothing", "0.5")
    smoothed = page.evaluate("[...charts][0].plot.data[2][2]")
    assert smoothed == pytest.approx((0.1 / 4 + 0.2 / 2 + 0.3) / (1 / 4 + 1 / 2 + 1))
    page.click("#more summary")
    expect(page.locator("#more h3")).to_contain_text(["grad_norm"])
    reward.locator(".u-over").click()
    expect(page.locator("#detail h3")).to_contain_text("step 5")


def test_groups_show_pictures_and_marks_and_can_be_found(view, tmp_path):
    pieces = [
        {"text": "", "splice": "memory", "length": 8},
        {"text": "Paris", "forced": "observation"},
        {"text": "!", "edits": [1]},
    ]
    groups = [
        group(1, 0, [rollout("no"), rollout("nope")], no_signal="all wrong"),
        group(1, 1),
        group(2, 0),
        group(3, 1, [rollout("x", 1.0, 0.7, pieces=pieces), rollout("y", 0.0, -0.7)], pictures=["ab.jpg"]),
    ]
    run = write_run(tmp_path / "run", groups)
    (run / "rollouts" / "pictures").mkdir()
    Image.new("RGB", (40, 30)).save(run / "rollouts" / "pictures" / "ab.jpg")

    page = view(run)

    expect(page.locator(".pictures img")).to_have_js_property("naturalWidth", 40)
    left, right = (card.bounding_box() for card in page.locator(".rollout").all())
    assert left["y"] == right["y"]
    expect(page.locator(".rollout").first).to_contain_text("advantage +0.7math 1")
    labels = [mark.get_attribute("data-label") for mark in page.locator(".rollout [data-label]").all()]
    assert labels == ["memory × 8", "observation", "injection, layer 1"]

    page.fill("[name=search]", "PARIS")
    expect(page.locator("#count")).to_have_text("1 group")
    expect(page.locator("#diagnoses")).to_contain_text("1 of 4 groups (25%)")
    page.click("#diagnoses a")
    expect(page.locator(".rollout .text")).to_have_text(["no", "nope"])
    page.click(".follow")
    expect(page.locator(".group h3")).to_have_text(["rl step 1 · prompt 0", "rl step 2 · prompt 0"])
    page.go_back()
    expect(page.locator("[name=only]")).to_have_value("no_signal/all wrong")


def test_a_run_without_a_step_says_so(view, tmp_path):
    page = view(write_run(tmp_path / "run", []))

    expect(page.locator("#runs")).to_contain_text("0 steps, not finished")
    expect(page.locator("#curves")).to_contain_text("not finished a step")


def test_100_000_rollouts_open_in_under_three_seconds_and_say_what_was_sampled(view, tmp_path):
    rollouts = [rollout(f"Line {n} of the working. " * 40, n % 2, n % 2 - 0.5) for n in range(8)]
    run = write_run(tmp_path / "run", [group(1 + n // 25, n % 2500, rollouts) for n in range(12_500)])
    page = view(run)

    # The clock of the page's own thread, so that a busy machine does not fail the test.
    clock = page.context.new_cdp_session(page)
    clock.send("Performance.enable", {"timeDomain": "threadTicks"})
    began = time.perf_counter()
    page.reload()
    expect(page.locator(".rollout")).to_have_count(8)
    wall = time.perf_counter() - began
    busy = {item["name"]: item["value"] for item in clock.send("Performance.getMetrics")["metrics"]}["TaskDuration"]
    print(f"opened in {wall:.2f} s, of which the page worked {busy:.2f} s")

    assert 0 < busy < 3
    expect(page.locator("#sampled")).to_contain_text("of 100,000 rollouts")
    assert "of 100,000 rollouts" in page.notes

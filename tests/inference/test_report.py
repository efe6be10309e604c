"""report.html, in Chromium."""

import base64
import io
import os
import random
import time

import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver.support.select import Select

import tiletune
from tests.support.receipts import QUESTION, write_receipts, write_rows
from tests.support.runs import overrides
from tiletune.cli import main
from tiletune.inference.evaluate.confidence import confidence_curve
from tiletune.inference.evaluate.report import Page, marked
from tiletune.inference.metrics import score_reply

MARKUP = "</script><!--<img src=x onerror=document.title='owned'> &amp; {{content}}"


@pytest.fixture(scope="module")
def browser(program):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    quiet = ("background-networking", "component-update", "sync", "gpu", "quic", "dev-shm-usage")
    for flag in (
        "headless",
        *(f"disable-{x}" for x in quiet),
        *["no-sandbox"] * (not os.geteuid()),
    ):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
    return browser.execute_script(script, selector)


def test_it_shows_the_scores_and_images_and_rows_text_stays_text(browser, idefics3, tmp_path):
    data = write_receipts(tmp_path / "<b>data", 2, question=MARKUP, answer={MARKUP: 1}, shop=MARKUP)
    pairs = overrides(idefics3("smolvlm"), data, tmp_path / "out")
    main(["eval", *pairs, "--max-new-tokens=2", "--group-by=shop"])
    for image in data.parent.glob("*.png"):
        image.unlink()
    browser.get((tmp_path / "out" / "report.html").as_uri())
    assert texts(browser, ".question") == [MARKUP] * 2
    assert texts(browser, ".answer") == [f'{{"{MARKUP}": 1}}'] * 2
    assert texts(browser, "td").count(MARKUP) == 2 and "valid JSON" in texts(browser, "th")
    assert texts(browser, "#data") == [f"on {data}"]
    images = browser.find_elements("css selector", "figure:not(.tiles) img")
    assert sorted(image.get_property("naturalHeight") for image in images) == [16, 32]
    assert "owned" not in browser.title and browser.get_log("browser") == []


def test_ten_thousand_rows_come_worst_first_and_can_be_filtered(browser, tmp_path):
    image = write_receipts(tmp_path / "data", 1).with_name("8.png")
    answer = '{"shop": "Deli", "total": "12.50"}'
    faults = {9000: answer.replace("50", "80"), 9500: "Sorry.", 9990: answer.replace("Deli", "X")}
    records = [
        {"tile_size": 16, "row": f"a.jsonl:{n}", "turn": 1, "images": [str(image)], "id": f"r{n}!"}
        | {"question": QUESTION, "prediction": reply, "answers": [answer]}
        | score_reply(reply, [answer])
        for n, reply in ((n, faults.get(n, answer)) for n in range(10_000))
    ]
    page = Page()
    page.add(records, [f"group {n % 4}" for n in range(10_000)])
    html = page.html({"model": "m", "data.path": "a.jsonl"}, [], [], "shop")
    (tmp_path / "report.html").write_text(html)
    began = time.monotonic()
    browser.get((tmp_path / "report.html").as_uri())
    assert texts(browser, ".reply")[:4] == [faults[9500], faults[9990], faults[9000], answer]
    browser.find_element("id", "more").click()
    assert len(texts(browser, "article")) == 200

    for name, choice, replies in (("group", "group 2", "2,500"), ("verdict", "Wrong", "1")):
        Select(browser.find_element("id", name)).select_by_visible_text(choice)
        assert texts(browser, "#count")[0].startswith(f"{replies} of 10,000")
    Select(browser.find_element("id", "group")).select_by_index(0)
    Select(browser.find_element("id", "field")).select_by_visible_text("Wrong total")
    assert texts(browser, ".reply") == [faults[9500], faults[9000]]
    browser.find_element("id", "search").send_keys("R9000!")
    assert texts(browser, "mark") == ["5", "8"]
    assert time.monotonic() - began < 30


@pytest.mark.parametrize(
    ("answer", "reply", "marks"),
    [
        ("a Red car", " a red cart\n", (["R"], ["r", "t"])),
        ("東京都", "京都", (["東"], [])),
        ("cafe\u0301s", "cafes", (["e\u0301"], ["e"])),
        ("1 000", "1000", ([" "], [])),
        ("x", "", (["x"], [])),
    ],
)
def test_only_the_characters_that_differ_are_marked(answer, reply, marks):
    pieces = marked(answer, reply)
    assert tuple(map("".join, pieces)) == (answer, reply.strip())
    assert tuple(own[1::2] for own in pieces) == marks


def test_a_wide_line_stays_legible_above_the_tiles_that_the_model_saw(browser, llava, tmp_path):
    line = Image.new("RGB", (1000, 40), "red")
    line.paste("blue", (400, 0, 600, 40))  # all that a crop to the middle square keeps
    line.save(tmp_path / "line.png")
    data = write_rows(tmp_path / "lines.jsonl", [{"image": "line.png", "answer": "x"}])
    pairs = overrides(llava(), data, tmp_path / "out", "data.image_fit=crop", "data.prompt=?")
    main(["eval", *pairs, "--max-new-tokens=1"])
    browser.set_window_size(1280, 800)
    browser.get((tmp_path / "out" / "report.html").as_uri())
    whole, tiles = browser.find_elements("tag name", "img")
    assert whole.size == {"width": 1000, "height": 40}
    seen = Image.open(io.BytesIO(base64.b64decode(tiles.get_attribute("src").partition(",")[2])))
    (_, most_red), _, (least_blue, _) = seen.getextrema()
    assert most_red < 20 and least_blue > 235
    assert texts(browser, "figcaption") == [f"The model saw 1 tile of {seen.width} px"]


def test_a_threshold_splits_the_replies_between_the_model_and_a_person(browser, tmp_path):
    replies = [
        *({"prediction": "ab", "confidence": confidence} for confidence in (0.99, 0.9573, 0.2)),
        {"prediction": "ax", "confidence": 0.9571},
        {"prediction": "aaaa", "confidence": None, "looped": True},
    ]
    rows = [{"question": "?", "answer": "ab"}] * 5
    result = tiletune.evaluate(data=rows, predictions=replies, output_dir=tmp_path)
    browser.get(result.report.as_uri())
    assert texts(browser, "#thresholds td") == [
        *("0.99", "20.0%", "100.0%", "0.00%"),
        *("0.9573", "40.0%", "100.0%", "0.00%"),
        *("0.2", "80.0%", "75.0%", "12.50%"),
    ]
    assert "1 of the replies fell into a loop" in texts(browser, "#notices")[0]
    Select(browser.find_element("id", "kept")).select_by_visible_text("To a person")
    assert texts(browser, ".reply") == ["aaaa"] and "Looped" in texts(browser, ".scores")[0]
    browser.execute_script("share.value = 0.4; share.dispatchEvent(new Event('input'))")
    assert texts(browser, ".reply") == ["aaaa", "ax", "ab"]
    assert "confidence 0.957" in texts(browser, ".scores")[1]
    [readout] = texts(browser, "#readout")
    assert "at least 0.9573 keeps 2 of 5" in readout and "3 for a person, including 1" in readout
    assert browser.get_log("browser") == []


def test_each_threshold_keeps_exactly_the_replies_that_its_point_counts():
    draws = random.Random(0)
    confidences = [None, 0.0, 1e-300, 1.0, 1.0, *(1 - draws.random() ** 8 for _ in range(900))]
    replies = [score_reply(draws.choice("ab"), ["a"]) | {"confidence": c} for c in confidences * 2]
    curve = confidence_curve(replies)
    assert 100 < len(curve) <= 201 and curve[-1]["kept"] == len(replies) - 2
    for point in curve:
        known = (reply for reply in replies if reply["confidence"] is not None)
        kept = [r["prediction"] for r in known if r["confidence"] >= point["threshold"]]
        assert (point["kept"], point["exact"]) == (len(kept), kept.count("a") / len(kept))

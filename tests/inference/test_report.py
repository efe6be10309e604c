"""report.html, in Chromium."""

import os
import time

import pytest
from selenium import webdriver
from selenium.webdriver.support.select import Select

from tests.support.receipts import QUESTION, write_receipts
from tests.support.runs import overrides
from tiletune.cli import main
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
    assert browser.execute_script("return [...document.images].map((i) => i.naturalHeight)") == [
        16,
        32,
    ]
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
    assert texts(browser, "mark") == ["50", "80"]
    assert time.monotonic() - began < 30


@pytest.mark.parametrize(
    ("texts", "pieces"),
    [
        (("a Red  car", " a red big car\n"), (["a Red  car"], [" a red ", "big", " car\n"])),
        (("東京都", "京都"), (["", "東", "京都"], ["京都"])),
        (("x", ""), (["", "x", ""], [""])),
    ],
)
def test_only_the_words_that_differ_are_marked(texts, pieces):
    found = marked(*texts)
    assert tuple(map("".join, found)) == texts
    assert [list(filter(str.strip, own[1::2])) for own in found] == [own[1::2] for own in pieces]

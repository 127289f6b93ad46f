"""`sandbox report`, as headless Chromium reads it."""

import html
import json
import os
import re

import pytest

from sandbox.base.text import printable
from sandbox.grant.primitives import PRIMITIVES
from sandbox.record.envelope import Key
from sandbox.review import report, timeline
from tests.review.made_up import (
    HOSTILE,
    READ,
    changed,
    family,
    hostile_record,
    new_run,
    record,
    refusal,
    seal,
)

CHROMIUM = (
    "chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run",
    "--disable-background-networking", "--disable-component-update", "--disable-sync",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
)  # fmt: skip
# The page allows no script of its own, so this one measures it from outside a phone-sized frame.
FRAME = """<!doctype html><meta charset="utf-8"><pre id="facts"></pre>
<iframe width="360" height="700" srcdoc="PAGE" onload="measure(this.contentDocument)"></iframe>
<script>
function measure(page) {
  const all = (selector, within = page) => [...within.querySelectorAll(selector)];
  const style = (element) => page.defaultView.getComputedStyle(element);
  const shape = (s) => [s.clipPath, s.borderRadius, s.borderTopWidth].join();
  const depth = (element) => (element ? 1 + depth(element.parentElement.closest("li")) : 0);
  const name = (element) => element.querySelector("bdi").textContent;
  facts.textContent = JSON.stringify({
    title: page.title,
    tags: [...new Set(all("*").map((element) => element.localName))],
    attributes: [...new Set(all("*").flatMap((element) => element.getAttributeNames()))],
    text: page.body.textContent,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    columns: all("#matrix thead th").map((cell) => cell.textContent),
    rows: Object.fromEntries(all("#matrix tbody tr").map(
      (row) => [name(row), all(".mark", row).map((mark) => mark.classList[1])])),
    shapes: all(".legend .mark").map((mark) => shape(style(mark))),
    depths: Object.fromEntries(all("#runs li").map((item) => [name(item), depth(item)])),
    bars: all("#inherited .track span").map((bar) => bar.offsetWidth),
    colours: [style(page.body).color, style(page.body).backgroundColor],
  });
}
</script>"""


def in_chromium(world, page, *flags):
    frame = world.root / "frame.html"
    frame.write_text(FRAME.replace("PAGE", html.escape(page)), encoding="utf-8")
    profile = f"--user-data-dir={world.root}/chromium"
    done = world.plain(*CHROMIUM, profile, *flags, "--dump-dom", frame.as_uri())
    facts = re.search(r'<pre id="facts">(.+?)</pre>', done.stdout, re.DOTALL)
    assert facts, done.stderr
    return json.loads(html.unescape(facts[1]))


def brightness(colour):
    return sum(map(int, re.findall(r"\d+", colour))) / 3


@pytest.fixture
def page_of(world, sandbox):
    def draw(*envelopes, flags=()):
        world.write("runs.jsonl", "\n".join(map(json.dumps, envelopes)))
        done = sandbox("report", "-o", "page.html", "runs.jsonl", *flags)
        assert done.exit_code == 0, done.stderr
        return (world.project / "page.html").read_text(encoding="utf-8")

    return draw


def test_the_page_draws_the_matrix_and_the_tree_and_fits_a_phone(world, page_of, launcher):
    holds = {READ: ["work"], "read.file.host": ["/srv"]}
    needs, inherited = [READ, "write.file.project"], list(PRIMITIVES)[:12]
    wide = record(launcher, "wide", holds, needs, inherited=inherited)
    seen = in_chromium(world, page_of(wide, refusal(launcher, "no"), *family(launcher).values()))
    assert [column.rstrip(" *") for column in seen["columns"][2:]] == list(PRIMITIVES)
    assert seen["rows"]["wide"][:5] == ["needed", "neither", "needed", "missing", "exposed"]
    assert seen["rows"]["agent"][:3] == ["unsure", "neither", "unsure"]
    assert seen["rows"]["no"] == ["neither"] * 27
    assert len(set(seen["shapes"])) == 5
    assert seen["depths"] == {"wide": 1, "no": 1, "agent": 1, "plan": 2, "loop": 2, "call": 3}
    assert seen["bars"][0] == pytest.approx(4 * seen["bars"][1], rel=0.1)
    assert seen["overflow"] == 0
    ink, paper = map(brightness, seen["colours"])
    assert ink < 60 < 220 < paper


def test_markup_and_control_characters_stay_text_also_in_the_dark(world, page_of, launcher):
    dark = "--blink-settings=preferredColorScheme=0"
    seen = in_chromium(world, page_of(hostile_record(launcher)), dark)
    assert list(seen["rows"]) == [printable(HOSTILE)]
    assert seen["text"].count(printable(HOSTILE)) >= 12
    assert seen["text"].replace("\n", "").isprintable()
    assert seen["title"] == "Exposure report"
    assert not {"img", "script", "a", "link", "iframe"} & {*seen["tags"]}
    assert not {"src", "href", "onerror"} & {*seen["attributes"]}
    assert seen["overflow"] == 0
    ink, paper = map(brightness, seen["colours"])
    assert paper < 60 < 220 < ink


def at(minute):
    return {"started_at": f"2027-01-01T{minute // 60:02}:{minute % 60:02}:00.000Z"}


def test_a_row_is_the_latest_run_and_admits_an_earlier_exposure(page_of, launcher):
    earlier = record(launcher, needs=[], outcome=at(1))
    page = page_of(record(launcher, needs=[READ], outcome=at(2)), earlier, refusal(launcher))
    assert '<td class="figure">0</td>' in page
    assert "3 runs, exposure once 1" in page
    assert re.findall(r'title="[^"]*: exposure (\w+)"', page) == ["1", "0"]


def test_a_long_history_is_folded_without_losing_its_peak(page_of, launcher, monkeypatch):
    monkeypatch.setattr(report, "MOST_RUNS", 20)
    runs = [record(launcher, needs=[] if n == 7 else [READ], outcome=at(n)) for n in range(130)]
    page = page_of(*runs)
    columns = re.findall(r'title="[^"]*: exposure (\w+)"', page)
    assert (len(columns) <= timeline.MOST_COLUMNS, columns.count("1")) == (True, 1)
    assert "Showing 20 of 130 runs" in page
    assert runs[-1]["body"]["id"] in page


def test_a_run_that_is_given_twice_counts_once_as_it_ended(page_of, launcher):
    run = new_run(launcher)
    page = page_of(seal(run, outcome={"status": "interrupted"}), seal(run), seal(run))
    assert "<dt>Runs</dt><dd>1</dd>" in page
    assert "interrupted" not in page


def test_records_from_many_machines_are_drawn_with_their_launchers(page_of):
    one, two = Key("one"), Key("two")
    page = page_of(record(one), record(two), flags=["--trust", f"{one.pub}\n{two.pub}"])
    assert (one.fp in page, two.fp in page, "not trusted" in page) == (True, True, False)
    assert "is not trusted" in page_of(record(one), flags=["--unsafe-trust-any"])


def test_with_no_path_the_store_is_drawn(sandbox, store, launcher):
    assert sandbox("report", "-o", "-").exit_code == 2
    store.end_run(refusal(launcher, "only-refused"), None)
    assert "only-refused" in sandbox("report", "-o", "-").stdout


def test_bad_input_leaves_every_file_as_it_was(world, sandbox, launcher):
    good = world.write("good.json", record(launcher))
    world.write("bad.json", changed(record(launcher), unit="other"))
    page, before = world.write("page.html", "earlier"), good.read_text()
    assert sandbox("report", "-o", page, "good.json", "bad.json").exit_code == 2
    assert sandbox("report", "-o", "good.json", "good.json").exit_code == 2
    assert sandbox("report", "-o", "absent/page.html", "good.json").exit_code == 2
    assert (page.read_text(), good.read_text()) == ("earlier", before)

"""report.html in a real browser, from journals that the tests write. No Ray runs."""

import json
import math
import os
import random
import shutil

import pytest

from distrain.sweeps.report import page as report
from distrain.sweeps.store.folder import SweepFolder

SPACE = [
    {"name": "lr", "range": [1e-4, 1e-1], "is_log": True},
    {"name": "dropout", "range": [0, 0.5]},
    {"name": "act", "opts": ["relu", "gelu", "tanh"]},
]
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    if program is None and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page with the network off. Any request, error or dialog fails the test."""
    context = browser.new_context(offline=True, viewport={"width": 1200, "height": 4000})
    context.set_default_timeout(120_000)
    tab, file, complaints = context.new_page(), tmp_path / "report.html", []
    tab.on("request", lambda sent: sent.url == file.as_uri() or complaints.append(sent.url))
    tab.on("console", lambda line: line.type == "error" and complaints.append(line.text))
    tab.on("pageerror", lambda error: complaints.append(error))
    tab.on("dialog", lambda dialog: complaints.append(dialog.message) or dialog.dismiss())

    def visit(html):
        SweepFolder(tmp_path).write_text(file.name, html)
        tab.goto(file.as_uri())
        for chart in tab.locator(".chart").all():
            chart.locator(".scatterlayer .trace").first.wait_for(state="attached")
        return tab

    yield visit
    context.close()
    assert not complaints


def sweep_of(path, values, events, **entries):
    manifest = {"command": "tune", "name": "sweep", "metric": "val_loss", "mode": "min", "seed": 0}
    manifest |= {"space": SPACE, "scheduler": {"name": "asha"}, "epochs": 9, "samples": len(values)}
    lines = map(json.dumps, [{"event": "trials", "values": values}, *events])
    (path / "journal.jsonl").write_text("".join(f"{line}\n" for line in lines))
    (folder := SweepFolder(path)).begin(manifest | entries)
    return folder


def drawn(count):
    draw = random.Random(0)
    return [
        {"lr": 10 ** draw.uniform(-4, -1), "dropout": draw.uniform(0, 0.5)}
        | {"act": draw.choice(SPACE[2]["opts"])}
        for _ in range(count)
    ]


def loss_of(values, epoch):
    return 0.3 + (math.log10(values["lr"]) + 2.5) ** 2 / 5 + values["dropout"] / 3 + 1 / epoch


def result(trial, epoch, loss, metric="val_loss"):
    facts = {"value": loss, "metrics": {metric: loss, "train_loss": loss * 0.9}, "unread": []}
    return {"event": "epoch", "trial": trial, "epoch": epoch, "checkpoint": "", **facts}


def failure(trial, cause):
    return {"event": "error", "trial": trial, "cause": cause, "details": f"Traceback:\n  {cause}"}


def one_trial(path):
    (values,) = drawn(1)
    return sweep_of(path, [values], [result(0, e, loss_of(values, e)) for e in range(1, 10)])


def many_trials(path):
    """Of 500, trial 7 blows up, trial 8 diverges, and the first of each hundred fails."""
    values, events = drawn(500), []
    order = sorted(range(500), key=lambda trial: loss_of(values[trial], 1))
    for place, trial in enumerate(order):
        for epoch in range(1, 1 + (9 if place < 55 else 3 if place < 166 else 1)):
            loss = {7: 1e30, 8: math.nan}.get(trial, loss_of(values[trial], epoch))
            events.append(result(trial, epoch, loss))
        stop = {"event": "stop", "trial": trial}
        events.append(stop if trial % 100 else failure(trial, "OutOfMemoryError: no room"))
    return sweep_of(path, values, [*events, failure(499, "KeyError: 'width'")])


def population(path, size=6):
    first, events = drawn(size), []
    values = list(first)
    for epoch in range(1, 10):
        events += [result(t, epoch, loss_of(values[t], epoch)) for t in range(size)]
        order = sorted(range(size), key=lambda trial: loss_of(values[trial], epoch))
        for donor, trial in zip(order[: size // 4] * (epoch < 9), reversed(order), strict=False):
            values[trial] = values[donor] | {"dropout": values[donor]["dropout"] * 0.8}
            facts = {"donor": donor, "values": values[trial], "checkpoint": ""}
            events.append({"event": "exploit", "trial": trial, **facts})
    return sweep_of(path, first, events, scheduler={"name": "pbt"})


def repeated(path):
    """Each of 5 configs on 3 folds. Config 4 is best on the easy fold, and worst on average."""
    values, events = drawn(5), []
    for trial in range(15):
        config, fold = divmod(trial, 3)
        offset = [-0.3, 0.9, 0.9][fold] if config == 4 else config / 10 + fold / 10
        events += [result(trial, epoch, offset + 1 + 1 / epoch) for epoch in range(1, 10)]
    return sweep_of(path, values, events, repeat=[{"name": "fold", "opts": [0, 1, 2]}])


def column(tab, name):
    index = tab.locator("#trials th").all_text_contents().index(name) + 1
    return tab.locator(f"#trials tbody tr:not([hidden]) td:nth-child({index})").all_text_contents()


def hover_on(tab, point):
    box = point.bounding_box()
    tab.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return tab.locator(".hovertext").text_content()


def test_one_trial_has_a_curve_to_hover_on_and_zoom_into(visit, tmp_path):
    folder = one_trial(tmp_path)
    tab = visit(report.render(folder))
    assert tab.locator(".chart").count() == 2 + 3 and column(tab, "status") == ["finished"]
    chart = tab.locator(".chart").first
    assert chart.locator(".scatterlayer .point").count() == 9
    label = hover_on(tab, chart.locator(".scatterlayer .point").nth(3))
    assert "trial 0" in label and f"{folder.history.epochs[3].value:.5g} at 4" in label

    before, box = chart.locator(".xtick").all_text_contents(), chart.bounding_box()
    tab.mouse.move(box["x"] + 300, box["y"] + 100)
    tab.mouse.down()
    tab.mouse.move(box["x"] + 550, box["y"] + 250, steps=3)
    tab.mouse.up()
    chart.locator(".xtick", has_text="9").wait_for(state="detached")
    assert set() < set(chart.locator(".xtick").all_text_contents()) < set(before)


def test_500_trials_are_sorted_and_filtered_and_the_figures_follow(visit, tmp_path):
    folder, values = many_trials(tmp_path), drawn(500)
    tab = visit(report.render(folder))
    assert len(column(tab, "trial")) == 500
    assert column(tab, "trial")[0] == str(folder.history.best.trial)
    scatter = tab.locator(".chart:not(.wide)").first
    assert scatter.locator(".point").count() == 499
    assert "1 off the scale" in scatter.locator(".ytitle").text_content()

    tab.click("#trials button:text-is('lr')")
    by_rate = sorted(range(500), key=lambda trial: values[trial]["lr"])
    assert column(tab, "trial") == list(map(str, by_rate))
    for _ in range(2):
        tab.click("#trials button:text-is('val_loss')")
    assert column(tab, "trial")[0] == "7" and column(tab, "trial")[-1] == "8"

    tab.fill("#filter", "GELU lr < 2e-4 status=stopped")
    statuses = [trial.status for trial in folder.history.trials]
    expected = [
        trial
        for trial, own in enumerate(values)
        if own["act"] == "gelu" and own["lr"] < 2e-4 and statuses[trial] == "stopped"
    ]
    assert sorted(map(int, column(tab, "trial"))) == expected and len(expected) > 5
    scatter.locator(".point").nth(len(expected)).wait_for(state="detached")
    assert scatter.locator(".point").count() == len(expected)
    tab.click(f"tr[data-trial='{expected[0]}']")
    assert f"trial {expected[0]}" in hover_on(tab, scatter.locator(".point").nth(len(expected)))

    assert [line.split("\n")[:3] for line in tab.locator(".failure").all_inner_texts()] == [
        ["OutOfMemoryError: no room", "", "Trials 0, 100, 200, 300, 400"],
        ["KeyError: 'width'", "", "Trial 499"],
    ]


def test_a_sweep_in_which_all_have_failed_shows_why(visit, tmp_path):
    events = [failure(trial, f"ValueError: {trial} at https://me:pw12@db/x") for trial in range(2)]
    tab = visit(report.render(sweep_of(tmp_path, drawn(2), events)))
    assert column(tab, "status") == ["failed"] * 2 and not tab.locator(".chart").count()
    causes = tab.locator(".failure b").all_text_contents()
    assert [cause[:13] for cause in causes] == ["ValueError: 0", "ValueError: 1"]
    assert "pw12" not in tab.content()


def test_the_family_tree_leads_to_the_best_weights(visit, tmp_path):
    folder = population(tmp_path)
    tab, lineage = visit(report.render(folder)), folder.history.best.lineage()
    assert len({epoch.trial for epoch in lineage}) > 2
    dots = tab.locator(".chart.wide").nth(2).locator(".trace").last.locator(".point")
    assert dots.count() == len(lineage)
    label = hover_on(tab, dots.nth(4))
    assert f"trial {lineage[4].trial}" in label and f"val_loss {lineage[4].value:.4g}" in label


def test_with_repeats_it_shows_the_means_and_how_sure_they_are(visit, tmp_path):
    tab = visit(report.render(repeated(tmp_path)))
    assert "mean of 3 repeats, with a standard deviation of 0.1" in tab.text_content("body")
    configs = tab.locator("table:has(button:text-is('spread')) tbody td:first-child")
    assert configs.all_text_contents() == list("01234") and len(column(tab, "fold")) == 15
    scatter = tab.locator(".chart:not(.wide)").first
    assert scatter.locator(".point").count() == scatter.locator(".yerror").count() == 5
    label = hover_on(tab, scatter.locator(".point").last)
    assert "config 0" in label and "runs 3" in label and f"{1.1 + 1 / 9:.5g} at" in label


def test_users_text_stays_text(visit, tmp_path):
    texts = ["</script><b>x", "<a href=/>%{x}&lt;", "<img src=x onerror=alert(1)>", "<!--\x1b[2J"]
    name, metric = "<i>key</i>", "<b>%{y}</b> loss"
    events = [result(trial, 1, trial + 1.0, metric) for trial in range(4)]
    entries = {"name": texts[0], "metric": metric, "space": [{"name": name, "opts": texts}]}
    values = [{name: text} for text in texts]
    tab = visit(
        report.render(sweep_of(tmp_path, values, [*events, failure(3, texts[2])], **entries))
    )
    assert tab.title() == tab.text_content("h1") == texts[0]
    assert column(tab, name) == [*texts[:3], repr(texts[3])]
    assert tab.text_content(".failure b") == texts[2]
    chart = tab.locator(".chart").last
    assert chart.locator(".xtick").all_text_contents()[:2] == texts[:2]
    assert chart.locator(".xtitle, .ytitle").all_text_contents() == [name, metric]
    assert f"{name} {texts[1]}" in hover_on(tab, chart.locator(".point").nth(2))
    assert not tab.locator("img, i, a[href]").count()


def test_the_summary_of_for_each_sorts_and_links(visit):
    rows = [{"sweep": "data=a#1", "val_loss": 10.0}, {"sweep": "data=b", "val_loss": 9.0}]
    tab = visit(report.render_summary("all", ["sweep", "val_loss"], rows))
    tab.click("button:text-is('val_loss')")
    links = [link.get_attribute("href") for link in tab.locator("a").all()]
    assert links == ["data%3Db/report.html", "data%3Da%231/report.html"]

"""The report in a real browser: Chromium from the PATH, driven by Playwright."""

import asyncio
import json
import math
import os
import shlex
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from nemo_rl import report
from nemo_rl.report import write_report
from tests.released.surface import nemo_rl_command
from tests.released.tiny_run import unpack
from tests.rig.launch import Experiment
from tests.rig.runs import FAILED, encode, episode, lines, record_run, segment, validate_two_datasets

pytestmark = pytest.mark.slow

MARKUP = '</script><!--<script><img src=x onerror="document.title=1"><b>&amp; /*DATA*/'
CALL = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
JUDGE = """
def score(text, row):
    if row["fails"]:
        raise RuntimeError("\\x1b[31mthe judge is down\\x1b[0m " + "<b>" * 2000 + " try again later")
    return len(text) % 5
"""


def play(row):
    tools = episode(1.0, f"row {row}?", f"<think>hm 🤔</think>{CALL}", "<tool_response>4</tool_response>\n", "4 €")
    rewritten = replace(episode(0.5), segments=(segment("Q", "one", logprob=-4), segment("summary", "two")))
    return tools, rewritten, episode(0.0, MARKUP, encode(MARKUP) + encode("€")[:2]), replace(FAILED, error=MARKUP)


def extra(step):
    names = ("validation/accuracy", "train/approx_entropy", "train/token_mult_prob_error", f"train/{MARKUP}/mean")
    return dict.fromkeys(names, step / 4)


def validate_with_markup(step):
    names = {MARKUP: 1.0, "__proto__": 0.0}
    groups = validate_two_datasets(step, text=MARKUP, rewards=names, info=dict.fromkeys(names, MARKUP))
    return [replace(group, dataset=MARKUP) for group in groups]


def play_oddly(row):
    return episode(1.0, "Q", "a\n\n\tb\u200b"), episode(0.0, "Name one.", '{"name": "Ada", "parameters": {}}')


async def record_odd_run(folder):
    """Steps 2 and 4 have rollouts. The first episode of step 2 drifted, and a line of step 4 is damaged."""
    metrics = {1: {"train/grad_norm": 1.0}, 2: {"validation/accuracy": 0.109}, 4: {"train/grad_norm": math.inf}}
    await record_run(folder, 4, {"logger.rollout_period": 2}, play=play_oddly, extra=lambda step: metrics.get(step, {}))
    first, *others = lines(folder / "rollouts/step_2.jsonl")
    records = [first | {"advantage": None, "left_out": "drift"}, *others]
    (folder / "rollouts/step_2.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    with (folder / "rollouts/step_4.jsonl").open("a") as file:
        file.write('{"row": 1}\n')
    return folder


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    root, settings = tmp_path_factory.mktemp("reports"), {"data.shuffle": False, "policy.model_name": MARKUP}
    lagging = {**settings, "grpo.async_grpo.enabled": True}
    first = asyncio.run(record_run(root / "<i>first", 3, lagging, play=play, extra=extra))
    second = asyncio.run(record_run(root / "second", 2, {**settings, "logger.rollout_period": 0}, extra=extra))
    write_report([first, second], root / "both.html")
    write_report([asyncio.run(record_run(root / "new", 0))], root / "new.html")
    write_report([asyncio.run(record_odd_run(root / "odd"))], root / "odd.html")
    write_report([asyncio.run(record_run(root / "valid", 3, validate=validate_two_datasets))], root / "valid.html")
    write_report([asyncio.run(record_run(root / "names", 1, validate=validate_with_markup))], root / "names.html")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "ROLLOUT_BYTES", 6000)
        write_report([asyncio.run(record_run(root / "a long run", 12))], root / "cut.html")
    return root


@pytest.fixture(scope="module")
def browser(reports):  # after the reports, since Playwright keeps an event loop running
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    flags = ["--disable-background-networking", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser, reports):
    """Every test also shows that the page raises no error and asks for nothing."""
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
    page.goto((reports / "both.html").as_uri())
    yield page
    page.close()
    assert problems == []


def choose(page, **choices):
    for name, label in choices.items():
        page.get_by_label(name, exact=True).select_option(label=label)


def column(page, table, index):
    return page.locator(f"{table} tbody td:nth-child({index})")


def test_curves_overlay_the_runs_and_read_out_under_the_pointer(page):
    charts = page.locator("#curves svg").all()
    assert [chart.locator("polyline").count() for chart in charts] == [2] * 6
    charts[1].locator("circle").nth(1).hover(force=True)
    expect(page.locator("#tip div")).to_have_text(["0.5 at step 2 · <i>first", "0.5 at step 2 · second"])
    expect(column(page, "#config > div", 1)).to_have_text(
        ["grpo.async_grpo.enabled", "logger.log_dir", "logger.rollout_period"]
    )


def test_time_and_prompts_follow_the_chosen_run(page):
    expect(column(page, "#time", 2)).to_have_text(["18 s", "7.5 s", "3 s", "1.5 s", "0 s"])
    expect(column(page, "#prompts", 2)).to_have_text(["6", "0", "0", "2"])
    expect(page.locator("#prompts .chip")).to_have_text(["row 6", "row 7"])
    choose(page, Run="second")
    expect(column(page, "#prompts", 2)).to_have_text(["4", "0", "0", "0"])
    expect(page.locator("#rollouts")).to_contain_text("rollouts for 0 of 2 steps")


def test_rollouts_are_found_by_step_group_reward_and_text(page):
    choose(page, Step="2")
    expect(column(page, "#episodes", 1)).to_have_text(["2"] * 4 + ["3"] * 4)
    choose(page, Group="3 (row 3)", Order="Lowest reward")
    expect(column(page, "#episodes", 3)).to_have_text(["0", "0.5", "1", "\N{EN DASH}"])
    page.get_by_label("Text").fill("SUMMARY")
    expect(column(page, "#episodes", 3)).to_have_text(["0.5"])
    expect(page.locator("#episode")).to_contain_text("context 2 of 2 starts here")


def test_turns_and_tool_calls_are_shown_with_their_tokens_coloured(page):
    expect(page.locator(".turn h4")).to_contain_text(["Prompt", "Model, turn 1", "Environment", "Model, turn 2"])
    boxes = [(box.get_attribute("data-label"), box.text_content()) for box in page.locator(".markup").all()]
    result = ("Tool result", "<tool_response>4</tool_response>")
    assert boxes == [("Thinking", "<think>hm 🤔</think>"), ("Tool call", CALL), result]
    (euro := page.locator(".turn.trained .token").last).hover()
    expect(page.locator("#tip")).to_contain_text('"€" (3 tokens)logprob -1.5 · probability 22.3%')
    expect(euro).to_have_css("background-color", "rgba(36, 160, 130, 0.275)")
    page.locator("#episodes tbody tr").first.click()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#episode")).to_contain_text("an advantage of 0 gives no gradient")
    expect(page.locator(".turn.untrained .token").first).to_have_css("background-color", "rgba(224, 150, 30, 0.616)")


def test_model_text_stays_text(page):
    page.locator("#episodes tbody tr").nth(2).click()
    assert page.locator(".turn pre").all_text_contents() == [MARKUP, MARKUP + "\N{REPLACEMENT CHARACTER}"]
    choose(page, Status="failed")
    expect(page.locator(".error")).to_have_text([MARKUP] * 2)
    expect(column(page, "#summary", 2)).to_have_text([MARKUP] * 2)
    assert (page.locator("img").count(), page.title()) == (0, "<i>first, second · GRPO report")


def test_validation_is_shown_by_dataset_and_filtered_by_parts_and_results(page, reports):
    page.goto((reports / "valid.html").as_uri())
    expect(column(page, "#validation", 1)).to_have_text(["All", "sums", "words"])
    expect(page.locator("#validation tbody tr").nth(1)).to_contain_text("0.125 ± 0.130.375 ± 0.13")
    expect(page.locator("#curves h3").last).to_contain_text("Validation: words")
    choose(page, Phase="Validation", Dataset="sums")
    count = page.locator("#episode-count")
    expect(count).to_have_text("8 of 16 episodes of step 3")
    conditions = [("rewards.right", "1", 3), ("rewards.right", "< 0.5", 5), ("info.verdict.why", "RIGHT", 3)]
    for field, condition, matches in conditions:
        choose(page, Where=field)
        page.get_by_label("is", exact=True).fill(condition)
        expect(count).to_have_text(f"{matches} of 16 episodes of step 3")
    choose(page, Step="1")
    expect(count).to_have_text("1 of 16 episodes of step 1")


def test_one_prompt_is_followed_across_validations(page, reports):
    page.goto((reports / "valid.html").as_uri())
    choose(page, Phase="Validation", Group="1 (row 1)")
    page.get_by_role("button", name="Follow this prompt").click()
    replies = ["wrong at 1", "wrong at 1", "right at 2", "wrong at 2", "right at 3", "wrong at 3"]
    expect(column(page, "#episodes", 4)).to_have_text(replies)
    expect(page.locator(".turn.context")).to_contain_text("held 1?")
    page.get_by_role("button", name="Back to step 3").click()
    expect(page.locator("#episode-count")).to_have_text("16 of 16 episodes of step 3")


def test_the_names_of_parts_datasets_and_results_stay_text(page, reports):
    page.goto((reports / "names.html").as_uri())
    choose(page, Phase="Validation", Dataset=MARKUP, Where="info.__proto__")
    expect(column(page, "#validation", 1)).to_have_text([MARKUP])
    expect(page.locator(".parts .chip")).to_have_text([f"{MARKUP} 1", "__proto__ 0"])
    expect(page.locator(".info div")).to_have_text([f"{MARKUP}: {MARKUP}", f"__proto__: {MARKUP}"])
    page.get_by_role("button", name="Follow this prompt").click()
    expect(column(page, "#episodes", 4)).to_have_text([MARKUP] * 2)
    assert (page.locator("img").count(), page.title()) == (0, "names · GRPO report")


def test_the_page_says_what_it_lacks(page, reports):
    page.goto((reports / "cut.html").as_uri())
    expect(page.locator("#rollouts")).to_contain_text("holds 10 of the 12 steps on disk")
    expect(page.locator("#rollouts")).to_contain_text("only the first episodes of 10 steps")
    page.goto((reports / "new.html").as_uri())
    expect(page.locator("#time")).to_contain_text("No step has finished yet")


def go_to_step(page, step):
    page.get_by_label("Go to step").fill(str(step))
    page.keyboard.press("Enter")


def test_a_step_that_the_page_lacks_comes_with_a_command_that_shows_it(page, reports, tmp_path):
    page.goto((reports / "cut.html").as_uri())
    held = page.get_by_label("Step", exact=True).locator("option").all_text_contents()
    step = next(step for step in range(1, 13) if str(step) not in held)
    go_to_step(page, step)
    expect(page.locator("#episodes")).to_be_hidden()
    _, *arguments = shlex.split(page.locator("#step-note code").text_content())
    nemo_rl_command(*arguments, cwd=tmp_path)
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#episode-count")).to_have_text(f"4 of 4 episodes of step {step}")


def test_a_step_that_the_run_lacks_is_explained(page, reports):
    page.goto((reports / "odd.html").as_uri())
    go_to_step(page, 3)
    expect(page.locator("#step-note")).to_contain_text("no rollouts for step 3, since logger.rollout_period is 2")
    go_to_step(page, 5)
    expect(page.locator("#step-note")).to_contain_text("There is no step 5")


def test_the_top_of_the_page_has_single_values_infinities_and_damage(page, reports):
    page.goto((reports / "odd.html").as_uri())
    expect(column(page, "#summary", 5)).to_have_text(["0.109 at step 2"])
    notices = ["train/grad_norm at step 4", "rollouts/step_4.jsonl, line 5: group: Field required"]
    expect(page.locator("#summary .notice")).to_contain_text(notices)
    page.locator("#curves .cross").hover(force=True)
    expect(page.locator("#tip")).to_contain_text("not finite at step 4")
    expect(page.locator("#step-note")).to_contain_text("its update was left out")
    expect(page.locator(".turn.trained")).to_have_count(0)


def test_drift_newlines_and_json_answers_are_shown_for_what_they_are(page, reports):
    page.goto((reports / "odd.html").as_uri())
    choose(page, Step="2")
    expect(page.locator("#episode")).to_contain_text("Not trained: its logprobs drifted")
    marks = page.locator(".token .invisible").all()
    assert [mark.get_attribute("data-mark") for mark in marks] == ["↵", "↵", "→", "U+200B"]
    marks[1].hover(position={"x": 2, "y": 5})
    expect(page.locator("#tip")).to_contain_text(r'"\n"logprob -0.5')
    page.locator("#episodes tbody tr").nth(1).click()
    expect(page.locator("#episode")).to_contain_text('"Ada"')
    expect(page.locator(".markup")).to_have_count(0)


@pytest.mark.parametrize("elsewhere", ["new.html", "both.html#config"])
def test_the_pickers_agree_with_the_page_after_back(page, reports, elsewhere):
    def chosen(name):
        return page.get_by_label(name, exact=True).locator("option:checked").text_content()

    choose(page, Metric="train/num_failed", Step="1", Status="failed")
    page.get_by_label("Text").fill("script")
    page.goto(f"{reports.as_uri()}/{elsewhere}")
    page.go_back()
    page.wait_for_timeout(300)  # A browser restores forms after the page has loaded.
    is_filtered = chosen("Status") == "failed"
    assert page.get_by_label("Text").input_value() == ("script" if is_filtered else "")
    count = f"{2 if is_filtered else 8} of 8 episodes of step {chosen('Step')}"
    expect(page.locator("#episode-count")).to_have_text(count)

    choose(page, Run="second")
    page.goto(f"{reports.as_uri()}/{elsewhere}")
    page.go_back()
    page.wait_for_timeout(300)
    expect(page.locator("#time h2 small")).to_have_text(chosen("Run"))


def test_a_folder_of_the_first_release_is_shown_with_its_errors(page, tmp_path):
    unpack("released-run.tar.xz", tmp_path)
    write_report([tmp_path / "logs"], tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#failures .error")).to_contain_text("the judge is down")
    expect(page.locator("#episode-count")).to_contain_text("of step 3")
    expect(page.locator("#summary .notice")).to_have_count(0)


def test_a_really_failing_environment_reaches_the_page(page, tmp_path, tiny_model):
    """A reward fails on row 1, on one validation row, and on every row of step 2. No rollout is written."""
    (tmp_path / "judge.py").write_text(JUDGE)
    validation = [{"prompt": "Check", "fails": fails} for fails in (False, False, True)]
    (tmp_path / "validation.jsonl").write_text("".join(json.dumps(row) + "\n" for row in validation))
    settings = {
        "env.reward": f"{tmp_path}/judge.py:score",
        "data.shuffle": False,
        "data.validation.data_path": tmp_path / "validation.jsonl",
        "grpo.val_at_start": True,
        "logger.rollout_period": 0,
    }
    rows = [{"prompt": f"Row {row}", "fails": row == 1 or row > 2} for row in range(12)]
    run = Experiment(tmp_path, tiny_model, settings, rows)
    with run.start() as driver:
        assert driver.wait() == 1
    nemo_rl_command("report", run.logs, cwd=tmp_path)

    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#summary .notice")).to_contain_text("16 of 16 rollouts of step 2 failed")
    expect(column(page, "#summary", 6)).to_have_text(["21"])
    expect(column(page, "#prompts", 2)).to_have_text(["2", "0", "5", "1"])
    expect(page.locator(".failure summary b")).to_have_text(["20 episodes in training", "1 episode in validation"])
    chips = ["row 1 step 1", *(f"row {row} step 2" for row in range(3, 7)), "row 2 step 0"]
    expect(page.locator(".failure .chip")).to_have_text(chips)
    error = page.locator(".failure .error").first.text_content()
    assert "the judge is down <b>" in error and "characters left out" in error and "try again later" in error

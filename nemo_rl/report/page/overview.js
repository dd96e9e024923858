// The summary, the curves, the time, the prompts and the config.

const CURVES = {
  "train/reward": "Reward",
  "validation/accuracy": "Validation",
  "train/mean_gen_tokens_per_sample": "Length",
  "train/approx_entropy": "Entropy",
  "train/token_mult_prob_error": "Logprob error",
};
const FIRST_OTHER_CURVE = "train/grad_norm";
const PHASES = {
  generation: { label: "Waiting for rollouts", color: "#3b76d9" },
  policy_training: { label: "Training", color: "#24a082" },
  weight_sync: { label: "Weight sync", color: "#e0a52b" },
  other: { label: "Other", color: "#98a0ad" },
  validation: { label: "Validation", color: "#b05bd0" },
};
const FATES = {
  trained: { label: "Trained", color: "#24a082" },
  filtered: { label: "Filtered", color: "#e0a52b" },
  failed: { label: "Failed", color: "#d8486c" },
  pending: { label: "Pending", color: "#3b76d9" },
  unlogged: { label: "Before this log began", color: "#98a0ad" },
};

// A metric's first and last values; or its only one, with the step.
function change(curve) {
  if (!curve) return "–";
  const { first, last } = curve;
  const shown = ({ value }) => (value === null ? "not finite" : number(value, 3));
  if (first.step === last.step) return [shown(last), dim(` at step ${last.step}`)];
  return el("span", { title: `Steps ${first.step} and ${last.step}` }, dim(`${shown(first)} → `), shown(last));
}

// What a reader must know of a run before trusting the rest of the page.
function notices({ name, ending, curves, damaged_lines, num_damaged_lines }) {
  const notice = (title, ...body) => el("div", { class: "card notice" }, el("h3", {}, `${name} ${title}`), body);
  const notFinite = Object.entries(curves)
    .filter(([, curve]) => curve.num_not_finite > 0)
    .map(([metric, curve]) => el("div", {}, el("code", {}, metric), ` ${notFiniteSteps(curve)}`));
  const damage = damaged_lines.map((line) => el("div", {}, line));
  return [
    ending !== null && notice("ended with an error", errorView(ending)),
    notFinite.length > 0 && notice("has values that are not finite", notFinite),
    damage.length > 0 && notice(`is damaged in ${counted(num_damaged_lines, "place")}, which this page omits`, damage),
  ];
}

function notFiniteSteps({ not_finite, num_not_finite }) {
  if (num_not_finite === 1) return `at step ${not_finite[0]}`;
  return `at ${number(num_not_finite)} steps, from step ${not_finite[0]}`;
}

function showSummary(runs) {
  const rows = runs.map((run, index) => [
    [swatch(runColor(index)), el("b", {}, run.name)],
    JSON.parse(run.config["policy.model_name"] ?? '"–"'),
    number(run.last_step),
    change(run.curves["train/reward"]),
    change(run.curves["validation/accuracy"]),
    number(sum(Object.values(run.failures.totals))),
    run.times ? duration(sum(Object.values(run.times.totals))) : "–",
  ]);
  const header = ["Run", "Model", "Steps", "Reward", "Validation", "Failed episodes", "Time in steps"];
  fill(byId("summary"), card(table(header, rows)), runs.map(notices));
}

function plot(runs, metric) {
  const lines = runs.map((run, index) => ({ name: run.name, color: runColor(index), curve: run.curves[metric] }));
  const recorded = lines.filter((line) => line.curve);
  if (!recorded.length) return el("p", { class: "empty" }, "Not recorded.");
  const lastStep = Math.max(...runs.map((run) => run.last_step));
  const hasCrosses = recorded.some((line) => line.curve.num_not_finite > 0);
  return [lineChart(recorded, lastStep), hasCrosses && note("× marks a step whose value was not finite.")];
}

// A plot of any one of the metrics that have none of their own.
function otherCurvesCard(runs) {
  const recorded = new Set(runs.flatMap((run) => Object.keys(run.curves)));
  const metrics = [...recorded].filter((name) => !(name in CURVES)).sort();
  const first = recorded.has(FIRST_OTHER_CURVE) ? FIRST_OTHER_CURVE : metrics[0];
  const chart = el("div", {}, plot(runs, first));
  const options = metrics.map((name) => [name, name]);
  const picker = select("Metric", options, (name) => fill(chart, plot(runs, name)));
  picker.control.value = first;
  return card(el("h3", {}, picker), chart);
}

function showCurves(runs) {
  const titled = ([metric, title]) => card(el("h3", {}, title, el("code", {}, metric)), plot(runs, metric));
  const strides = runs.flatMap((run) => Object.values(run.curves).map((curve) => curve.stride));
  const stride = Math.max(1, ...strides);
  const leftOut = sum(runs.map((run) => run.metrics_left_out));
  const breakdown = [...new Map(runs.flatMap((run) => run.titles))];
  const hasErrors = runs.some((run) => Object.values(run.curves).some((curve) => curve.low && curve.stride === 1));
  fill(
    byId("curves"),
    heading("Curves"),
    el("div", { class: "plots" }, Object.entries(CURVES).map(titled), otherCurvesCard(runs), breakdown.map(titled)),
    hasErrors && note("The band around a validation's mean is one standard error."),
    stride > 1 && note(`A point is the mean of up to ${stride} steps, and the band spans their extremes.`),
    leftOut > 0 && note(`Left out, but in metrics.jsonl: ${counted(leftOut, "more metric")}.`),
  );
}

function barsCard(title, bars, kinds, format) {
  const averaged = bars.stride > 1 && note(`A bar is the mean of ${bars.stride} steps.`);
  return card(el("h3", {}, title), barChart(bars, kinds, format), averaged);
}

function showTime(run) {
  const title = heading("Where the time went", run);
  if (!run.times) return fill(byId("time"), title, note("No step has finished yet."));
  const totals = card(
    shares(run.times.totals, PHASES, ["Phase", "Total"], duration),
    note("Start-up, checkpoints and validation before step 1 are not counted."),
  );
  const chart = barsCard("Seconds a step", run.times, PHASES, duration);
  fill(byId("time"), title, el("div", { class: "split" }, totals, chart));
}

function showPrompts(run) {
  const title = heading("What became of each prompt", run);
  const { account } = run;
  if (!account) return fill(byId("prompts"), title, note("No step is recorded in prompts.jsonl."));
  const totals = { ...account.totals };
  if (account.unlogged > 0) totals.unlogged = account.unlogged;
  const overview = card(shares(totals, FATES, ["Outcome", "Prompts"], number), accountNote(account, totals));
  const chart = barsCard("Prompts a step", account.by_step, FATES, number);
  const lists = Object.entries(account.listed)
    .filter(([, entries]) => entries.length > 0)
    .map(([fate, entries]) => listedRows(FATES[fate], entries, totals[fate]));
  fill(byId("prompts"), title, el("div", { class: "split" }, overview, chart), lists);
}

function accountNote({ rows, epochs, not_started, trained_rows, zero_advantage, episodes }, totals) {
  const statuses = Object.entries(episodes).map(([status, count]) => `${number(count)} ${status}`);
  return note(
    `${counted(rows, "row")} × ${counted(epochs, "epoch")}: `,
    `${number(sum(Object.values(totals)))} started, ${number(not_started)} not started. `,
    `${counted(trained_rows, "distinct row")} trained. `,
    zero_advantage > 0 && `${number(zero_advantage)} of the trained prompts had only zero advantages. `,
    `Episodes: ${statuses.join(", ")}.`,
  );
}

function listedRows({ label, color }, entries, total) {
  const extent = entries.length < total ? `${entries.length} of ${number(total)}; prompts.jsonl has all` : total;
  return el(
    "details",
    { class: "card" },
    el("summary", {}, swatch(color), `${label} prompts (${extent})`),
    el("div", { class: "chips" }, entries.map(rowChip)),
  );
}

function showConfig(runs) {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.config)))];
  const differing = keys.filter((key) => new Set(runs.map((run) => run.config[key])).size > 1);
  const header = ["Key", ...runs.map((run, index) => [swatch(runColor(index)), run.name])];
  const row = (key) => [key, ...runs.map((run) => run.config[key] ?? "–")];
  const listing = (names) => table(header, names.map(row));
  fill(
    byId("config"),
    heading("Config"),
    differing.length > 0 && card(el("h3", {}, "Where the runs differ"), listing(differing)),
    el("details", { class: "card" }, el("summary", {}, `All ${counted(keys.length, "key")}`), listing(keys)),
  );
}

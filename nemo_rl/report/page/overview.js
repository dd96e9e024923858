// Every section but the rollouts.

const CURVES = {
  "train/reward": "Reward",
  "validation/accuracy": "Validation",
  "train/mean_gen_tokens_per_sample": "Length",
  "train/approx_entropy": "Entropy",
  "train/token_mult_prob_error": "Logprob error",
};
const PHASES = {
  generation: ["Waiting for rollouts", "#3b76d9"],
  policy_training: ["Training", "#24a082"],
  weight_sync: ["Weight sync", "#e0a52b"],
  other: ["Other", "#98a0ad"],
  validation: ["Validation", "#b05bd0"],
};
const FATES = {
  trained: ["Trained", "#24a082"],
  filtered: ["Filtered", "#e0a52b"],
  failed: ["Failed", "#d8486c"],
  pending: ["Pending", "#3b76d9"],
  unlogged: ["Before this log began", "#98a0ad"],
};
const card = (...children) => el("div", { class: "card" }, children);

function showSummary(runs) {
  const change = (curve) =>
    curve ? [el("span", { class: "dim" }, `${number(curve.first, 3)} → `), number(curve.last, 3)] : "–";
  const rows = runs.map((run, index) => [
    [swatch(runColor(index)), el("b", {}, run.name)],
    JSON.parse(run.config["policy.model_name"] ?? '"–"'),
    number(run.last_step),
    change(run.curves["train/reward"]),
    change(run.curves["validation/accuracy"]),
    run.times ? duration(sum(Object.values(run.times.totals))) : "–",
  ]);
  fill(byId("summary"), card(table(["Run", "Model", "Steps", "Reward", "Validation", "Time in steps"], rows)));
}

function showCurves(runs) {
  const lastStep = Math.max(...runs.map((run) => run.last_step));
  const plot = (metric) => {
    const lines = runs.map((run, index) => ({ name: run.name, color: runColor(index), curve: run.curves[metric] }));
    const present = lines.filter((line) => line.curve);
    return present.length ? lineChart(present, lastStep) : el("p", { class: "empty" }, "Not recorded.");
  };
  const others = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))]
    .filter((name) => !(name in CURVES))
    .sort();
  others.sort((a, b) => (b === "train/grad_norm") - (a === "train/grad_norm"));
  const chosen = el("div", {}, plot(others[0]));
  const picker = select(
    "Metric",
    others.map((name) => [name, name]),
    (name) => fill(chosen, plot(name)),
  );
  const stride = Math.max(1, ...runs.flatMap((run) => Object.values(run.curves).map((curve) => curve.stride)));
  const leftOut = sum(runs.map((run) => run.metrics_left_out));
  fill(
    byId("curves"),
    heading("Curves"),
    el(
      "div",
      { class: "plots" },
      Object.entries(CURVES).map(([metric, title]) => card(el("h3", {}, title, el("code", {}, metric)), plot(metric))),
      card(el("h3", {}, picker), chosen),
    ),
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
  fill(
    byId("time"),
    title,
    el("div", { class: "split" }, totals, barsCard("Seconds a step", run.times, PHASES, duration)),
  );
}

function showPrompts(run) {
  const [title, account] = [heading("What became of each prompt", run), run.account];
  if (!account) return fill(byId("prompts"), title, note("No step is recorded in prompts.jsonl."));
  const totals = { ...account.totals, ...(account.unlogged > 0 && { unlogged: account.unlogged }) };
  const episodes = Object.entries(account.episodes).map(([status, count]) => `${number(count)} ${status}`);
  const overview = card(
    shares(totals, FATES, ["Outcome", "Prompts"], number),
    note(
      `${counted(account.rows, "row")} × ${counted(account.epochs, "epoch")}: `,
      `${number(sum(Object.values(totals)))} started, ${number(account.not_started)} not started. `,
      `${counted(account.trained_rows, "distinct row")} trained. `,
      account.zero_advantage > 0 &&
        `${number(account.zero_advantage)} of the trained prompts had only zero advantages. `,
      `Episodes: ${episodes.join(", ")}.`,
    ),
  );
  fill(
    byId("prompts"),
    title,
    el("div", { class: "split" }, overview, barsCard("Prompts a step", account.by_step, FATES, number)),
    Object.entries(account.listed).map(
      ([fate, entries]) => entries.length > 0 && listedRows(fate, entries, totals[fate]),
    ),
  );
}

function listedRows(fate, entries, total) {
  const extent =
    entries.length < total ? `${number(entries.length)} of ${number(total)}; prompts.jsonl has all` : number(total);
  const chip = ([row, step]) =>
    el("span", { class: "chip" }, `row ${row}`, step && el("span", { class: "dim" }, ` step ${step}`));
  return el(
    "details",
    { class: "card" },
    el("summary", {}, swatch(FATES[fate][1]), `${FATES[fate][0]} prompts (${extent})`),
    el("div", { class: "chips" }, entries.map(chip)),
  );
}

function showConfig(runs) {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.config)))];
  const differing = keys.filter((key) => new Set(runs.map((run) => run.config[key])).size > 1);
  const header = ["Key", ...runs.map((run, index) => [swatch(runColor(index)), run.name])];
  const listing = (names) =>
    table(
      header,
      names.map((key) => [key, ...runs.map((run) => run.config[key] ?? "–")]),
    );
  fill(
    byId("config"),
    heading("Config"),
    differing.length > 0 && card(el("h3", {}, "Where the runs differ"), listing(differing)),
    el("details", { class: "card" }, el("summary", {}, `All ${counted(keys.length, "key")}`), listing(keys)),
  );
}

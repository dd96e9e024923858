// The rollout browser: a step, then a group or an order, then an episode. Or one prompt, across the steps.

const byRewardFalling = (a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity);
const ORDERS = {
  group: { label: "By group", compare: (a, b) => a.step - b.step || a.group - b.group || byRewardFalling(a, b) },
  best: { label: "Highest reward", compare: byRewardFalling },
  worst: { label: "Lowest reward", compare: (a, b) => (a.reward ?? Infinity) - (b.reward ?? Infinity) },
  longest: { label: "Longest", compare: (a, b) => sampledCount(b) - sampledCount(a) },
};
const STATUSES = ["ok", "truncated", "filtered", "failed"];
const SKIPPED_UPDATES = {
  some: "A gradient of this step was not finite, so its update was left out. The step's other updates were applied.",
  all: "The gradient of this step was not finite, so its update was left out.",
};

function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// Sentences on the rollouts that the run did not write, or that this page does not hold.
function omissions({ rollouts, config, last_step }) {
  const { steps, on_disk, named, missing, decoded, validation } = rollouts;
  const numCut = steps.filter((step) => !step.whole).length;
  const maxGroups = Number(config["logger.max_rollout_groups"]);
  const choice = named ? "as --steps asked" : "evenly spaced; nemo-rl report --steps picks others";
  const sentences = [
    on_disk.length < last_step &&
      `The run folder has rollouts for ${number(on_disk.length)} of ${counted(last_step, "step")}.`,
    missing.length > 0 && `It has none for ${missing.join(", ")}, which --steps asked for.`,
    maxGroups > 0 && `The run wrote at most ${counted(maxGroups, "group")} a step.`,
    steps.length < on_disk.length &&
      `This page holds ${steps.length} of the ${number(on_disk.length)} steps on disk, ${choice}.`,
    numCut > 0 && `It holds only the first episodes of ${counted(numCut, "step")}; name fewer in --steps to see more.`,
    validation.steps.length < validation.on_disk.length &&
      `It holds ${validation.steps.length} of the ${counted(validation.on_disk.length, "validation")} on disk.`,
    validation.stride > 1 && `Of a validation it holds one row in ${validation.stride}; name fewer --steps to see more.`,
    !decoded &&
      on_disk.length + validation.on_disk.length > 0 &&
      "Tokens are shown as ids, since the run folder has no readable tokenizer.json.",
  ];
  return sentences.filter(Boolean).join(" ");
}

function whyMissing({ rollouts, config, last_step, shell_path }, phase, step) {
  if (phase.on_disk.includes(step)) {
    const command = el("code", {}, `nemo-rl report ${shell_path} --steps ${step}`);
    return [`Step ${step} is in the run folder, but not in this page. To see it, run `, command];
  }
  if (phase === rollouts.validation) return `The run folder has no validation of step ${step}.`;
  if (!Number.isInteger(step) || step < 1 || step > last_step)
    return `There is no step ${step}: the run has finished ${counted(last_step, "step")}.`;
  const period = Number(config["logger.rollout_period"] ?? 1);
  const cause = step % period === 0 ? "" : `, since logger.rollout_period is ${period}`;
  return `The run folder has no rollouts for step ${step}${cause}.`;
}

function searchText(episode) {
  return [episode.error, episode.text, ...episode.segments.flat().map(turnText)].join("").toLowerCase();
}

function episodeCells(episode) {
  const status = el("span", { class: `chip ${episode.status}` }, episode.status);
  return [episode.group, status, number(episode.reward, 3), signed(episode.advantage), number(sampledCount(episode))];
}

// An episode of a prompt that is being followed.
function followedCells(episode) {
  const reply = episode.text ?? turnText(replies(episode).at(-1) ?? { tokens: [] });
  const [, status, reward] = episodeCells(episode);
  return [episode.step, status, reward, el("span", { class: "reply" }, reply.slice(0, 200))];
}

async function episodesOf(step, isWanted = () => true) {
  return (await unpack(step.packed)).filter(isWanted).map((episode) => ({
    ...episode,
    step: step.step,
    why_untrained: episode.why_untrained ?? (step.skipped_updates === "all" ? "skipped_update" : null),
    searched: searchText(episode),
    fields: fieldsOf(episode),
  }));
}

class RolloutBrowser {
  constructor(run) {
    this.run = run;
    this.phase = null; // run.rollouts, or its validation
    this.view = null; // what was last asked for: {step}, an entry of the phase's steps; with {row} if it is followed
    this.episodes = null; // its episodes, once they are unpacked
    this.filter = { group: "", dataset: "", status: "", order: "group", text: "", field: "reward", condition: "" };

    this.pickers = { step: el("span"), group: el("span"), dataset: el("span"), field: el("span") };
    this.stepInput = input("Go to step", "number", { onchange: (text) => text && this.goTo(Number(text)) });
    this.count = el("span", { class: "dim", id: "episode-count" });
    this.stepNote = el("p", { class: "card notice", id: "step-note" });
    this.list = el("div", { class: "card", id: "episodes" });
    this.detail = el("div", { class: "card", id: "episode" });
    this.panes = el("div", { class: "split" }, this.list, this.detail);
    this.nodes = [this.controls(), this.stepNote, this.panes];
  }

  controls() {
    const { rollouts } = this.run;
    const phases = { Training: rollouts, Validation: rollouts.validation };
    const names = Object.keys(phases).filter((name) => phases[name].steps.length > 0);
    const orders = Object.entries(ORDERS).map(([key, { label }]) => [key, label]);
    const statuses = [["", "Any"], ...STATUSES.map((name) => [name, name])];
    const condition = input("is", "search", { oninput: (text) => this.setFilter("condition", text) });
    condition.control.placeholder = "1, < 0.5 or a word";
    return el(
      "div",
      { class: "controls" },
      select("Phase", asOptions(names), (name) => this.showPhase(phases[name])),
      this.pickers.step,
      this.stepInput,
      this.pickers.dataset,
      this.pickers.group,
      select("Order", orders, (key) => this.setFilter("order", key)),
      select("Status", statuses, (name) => this.setFilter("status", name)),
      input("Text", "search", { oninput: (text) => this.setFilter("text", text.toLowerCase()) }),
      this.pickers.field,
      condition,
      this.count,
    );
  }

  showPhase(phase) {
    this.phase = phase;
    this.stepPicker = select("Step", asOptions(phase.steps.map(({ step }) => step)), (step) => this.goTo(Number(step)));
    fill(this.pickers.step, this.stepPicker);
    this.goTo(phase.steps.at(-1).step);
  }

  goTo(stepNumber) {
    const step = this.phase.steps.find((each) => each.step === stepNumber);
    this.stepPicker.control.value = stepNumber;
    this.stepInput.control.value = step ? "" : stepNumber;
    this.panes.hidden = !step;
    fill(this.stepNote, step ? SKIPPED_UPDATES[step.skipped_updates] : whyMissing(this.run, this.phase, stepNumber));
    if (step) return this.show({ step }, episodesOf(step));
    this.view = null;
    this.episodes = null;
    fill(this.pickers.group);
    fill(this.count);
  }

  follow(row) {
    const ofRow = this.phase.steps.map((step) => episodesOf(step, (episode) => episode.row === row));
    const episodes = Promise.all(ofRow).then((bySteps) => bySteps.flat());
    fill(this.stepNote);
    this.show({ step: this.view.step, row }, episodes);
  }

  get isFollowing() {
    return "row" in this.view;
  }

  async show(view, unpacking) {
    this.view = view;
    this.episodes = null;
    const episodes = await unpacking;
    if (view !== this.view) return; // Something else was picked meanwhile.
    this.episodes = episodes;
    this.filter.group = "";
    const groups = new Map(episodes.map(({ group, row }) => [group, `${group} (row ${row})`]));
    const datasets = new Set([...episodes.map(({ dataset }) => dataset), this.filter.dataset].filter(Boolean));
    const fields = new Set([this.filter.field, ...episodes.flatMap(({ fields }) => [...fields.keys()])]);
    this.offer("group", "Group", [["", "All"], ...groups]);
    this.offer("dataset", "Dataset", [["", "All"], ...asOptions([...datasets].sort())]);
    this.offer("field", "Where", asOptions([...fields].sort()));
    this.pickers.dataset.hidden = datasets.size === 0;
    this.showList();
  }

  offer(name, label, options) {
    const picker = select(label, options, (value) => this.setFilter(name, value));
    picker.control.value = this.filter[name];
    fill(this.pickers[name], picker);
  }

  setFilter(name, value) {
    this.filter[name] = value;
    if (this.episodes) this.showList();
  }

  matches(episode) {
    const { group, dataset, status, text, field, condition } = this.filter;
    if (group && String(episode.group) !== group) return false;
    if (dataset && episode.dataset !== dataset) return false;
    if (status && episode.status !== status) return false;
    if (condition.trim() && !meets(episode.fields.get(field), condition)) return false;
    return episode.searched.includes(text);
  }

  describeCount(shown) {
    const { step, row } = this.view;
    const held = counted(this.episodes.length, "episode");
    if (this.isFollowing) return `${number(shown)} of ${held} of row ${row}, in the steps that this page holds`;
    const part = this.phase === this.run.rollouts ? "the first " : "a sample of ";
    return `${number(shown)} of ${step.whole ? "" : part}${held} of step ${step.step}`;
  }

  showList() {
    const { order } = this.filter;
    const shown = this.episodes.filter((episode) => this.matches(episode)).sort(ORDERS[order].compare);
    fill(this.count, this.describeCount(shown.length));
    if (this.isFollowing) fill(this.list, table(["Step", "Status", "Reward", "Reply"], shown.map(followedCells)));
    else fill(this.list, table(["Group", "Status", "Reward", "Adv.", "Tokens"], shown.map(episodeCells)));

    const rows = [...this.list.querySelectorAll("tbody tr")];
    rows.forEach((row, index) => {
      const startsGroup = index > 0 && ["step", "group"].some((key) => shown[index - 1][key] !== shown[index][key]);
      row.classList.toggle("first", order === "group" && startsGroup);
      row.tabIndex = 0;
      row.onfocus = () => this.open(row, shown[index]);
      row.onkeydown = (event) => {
        const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
        if (!move) return;
        event.preventDefault();
        rows[index + move]?.focus();
      };
    });
    if (shown.length) this.open(rows[0], shown[0]);
    else fill(this.detail, this.isFollowing && this.followButton(), el("p", { class: "empty" }, "No episode matches."));
  }

  followButton(episode) {
    const { step } = this.view.step;
    if (this.isFollowing) return el("button", { onclick: () => this.goTo(step) }, `Back to step ${step}`);
    return el("button", { onclick: () => this.follow(episode.row) }, "Follow this prompt across steps");
  }

  open(row, episode) {
    this.list.querySelector(".open")?.classList.remove("open");
    row.classList.add("open");
    fill(this.detail, this.followButton(episode), transcript(episode), tokenLegend());
    this.detail.scrollTop = 0;
  }
}

function showRollouts(run) {
  const leftOut = omissions(run);
  const section = fill(byId("rollouts"), heading("Rollouts", run), leftOut && note(leftOut));
  const phase = [run.rollouts, run.rollouts.validation].find(({ steps }) => steps.length > 0);
  if (!phase) return section.append(note("There are no rollouts to show."));
  const browser = new RolloutBrowser(run);
  section.append(...browser.nodes);
  browser.showPhase(phase);
}

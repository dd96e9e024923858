// The rollout browser: a step, then a group or an order, then an episode.

const ORDERS = {
  group: ["By group", (a, b) => a.group - b.group || (b.reward ?? -Infinity) - (a.reward ?? -Infinity)],
  best: ["Highest reward", (a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity)],
  worst: ["Lowest reward", (a, b) => (a.reward ?? Infinity) - (b.reward ?? Infinity)],
  longest: ["Longest", (a, b) => sampledCount(b) - sampledCount(a)],
};
const STATUSES = ["ok", "truncated", "filtered", "failed"];

function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function omissions({ rollouts, config, last_step }) {
  const { steps, on_disk, decoded } = rollouts;
  const cut = steps.filter((step) => !step.whole).length;
  const kept = Number(config["logger.max_rollout_groups"]);
  return [
    on_disk < last_step && `The run folder has rollouts for ${number(on_disk)} of ${counted(last_step, "step")}. `,
    kept > 0 && `The run wrote at most ${counted(kept, "group")} a step. `,
    steps.length < on_disk &&
      `To stay small, this page holds ${steps.length} of the ${number(on_disk)} steps on disk, evenly spaced. `,
    cut > 0 && `It holds only the first episodes of ${counted(cut, "step")}; rollouts/ has the rest. `,
    !decoded && on_disk > 0 && "Tokens are shown as ids, since the run folder has no readable tokenizer.json.",
  ].filter(Boolean);
}

class RolloutBrowser {
  constructor(steps) {
    this.steps = steps;
    this.filter = { group: "", status: "", order: "group", text: "" };
    this.groupPicker = el("span");
    this.count = el("span", { class: "dim", id: "episode-count" });
    this.list = el("div", { class: "card", id: "episodes" });
    this.detail = el("div", { class: "card", id: "episode" });
    const stepPicker = select(
      "Step",
      steps.map(({ step }, index) => [index, step]),
      (index) => this.load(index),
    );
    stepPicker.lastChild.value = steps.length - 1;
    const search = el("input", { type: "search", oninput: () => this.set("text", search.value.toLowerCase()) });
    const controls = el(
      "div",
      { class: "controls" },
      stepPicker,
      this.groupPicker,
      select(
        "Order",
        Object.entries(ORDERS).map(([key, [label]]) => [key, label]),
        (key) => this.set("order", key),
      ),
      select("Status", [["", "Any"], ...STATUSES.map((name) => [name, name])], (name) => this.set("status", name)),
      el("label", {}, "Text", search),
      this.count,
    );
    this.nodes = [controls, el("div", { class: "split" }, this.list, this.detail)];
    this.load(steps.length - 1);
  }

  async load(index) {
    const step = (this.wanted = this.steps[index]);
    const episodes = await unpack(step.packed);
    if (step !== this.wanted) return;
    for (const episode of episodes) {
      episode.text = [episode.error, ...episode.segments.flat().map((turn) => turn.tokens.join(""))]
        .join("")
        .toLowerCase();
    }
    this.episodes = episodes;
    const groups = new Map(episodes.map(({ group, row }) => [group, `${group} (row ${row})`]));
    fill(
      this.groupPicker,
      select("Group", [["", "All"], ...groups], (group) => this.set("group", group)),
    );
    this.set("group", "");
  }

  set(name, value) {
    this.filter[name] = value;
    if (!this.episodes) return;
    const { group, status, order, text } = this.filter;
    const wanted = (e) =>
      (!group || String(e.group) === group) && (!status || e.status === status) && e.text.includes(text);
    const shown = this.episodes.filter(wanted).sort(ORDERS[order][1]);
    const extent = this.wanted.whole ? "" : "the first ";
    fill(
      this.count,
      `${number(shown.length)} of ${extent}${counted(this.episodes.length, "episode")} of step ${this.wanted.step}`,
    );
    fill(this.list, table(["Group", "Status", "Reward", "Adv.", "Tokens"], shown.map(RolloutBrowser.cells)));
    const rows = [...this.list.querySelectorAll("tbody tr")];
    rows.forEach((row, index) => {
      row.tabIndex = 0;
      row.classList.toggle("first", order === "group" && index > 0 && shown[index - 1].group !== shown[index].group);
      row.onfocus = () => this.open(row, shown[index]);
      row.onkeydown = (event) => {
        const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
        if (!move) return;
        event.preventDefault();
        rows[index + move]?.focus();
      };
    });
    if (shown.length) this.open(rows[0], shown[0]);
    else fill(this.detail, el("p", { class: "empty" }, "No episode matches."));
  }

  open(row, episode) {
    this.list.querySelector(".open")?.classList.remove("open");
    row.classList.add("open");
    fill(this.detail, transcript(episode), tokenLegend());
    this.detail.scrollTop = 0;
  }

  static cells(episode) {
    const status = el("span", { class: `chip ${episode.status}` }, episode.status);
    return [episode.group, status, number(episode.reward, 3), signed(episode.advantage), number(sampledCount(episode))];
  }
}

function showRollouts(run) {
  const [{ steps }, leftOut] = [run.rollouts, omissions(run)];
  fill(
    byId("rollouts"),
    heading("Rollouts", run),
    leftOut.length > 0 && note(leftOut),
    steps.length ? new RolloutBrowser(steps).nodes : note("There are no rollouts to show. See logger.rollout_period."),
  );
}

// One episode, turn by turn and token by token.

const DARKEST_LOGPROB = -5;
const WHY_UNTRAINED = {
  failed: "it failed",
  validation: "it is part of a validation",
  nothing_sampled: "nothing was sampled",
  masked: "the environment masked it",
  truncated: "it was truncated, and grpo.overlong_filtering is on",
  drift: "its logprobs drifted from the trainer's by more than grpo.seq_logprob_error_threshold",
  equal_rewards: "its group's rewards were all equal, so dynamic sampling rejected the group",
  no_room: "its prompt left no room for a reply",
  too_few_episodes: "it was the only usable episode of its group",
  zero_advantage: "an advantage of 0 gives no gradient",
  skipped_update: "the gradient of its step was not finite",
  masked_or_rejected: "it was masked, or its group was rejected; this run did not record which",
  unknown: "this run did not record why",
};
// Characters that take no room, or no ink. Joiners are not among them, since they shape their neighbours.
const INVISIBLE = /([\p{Cc}\u00ad\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff])/u;
const INVISIBLE_MARKS = { "\n": "↵", "\t": "→" };

const shade = (logprob) => `--shade:${Math.min(logprob / DARKEST_LOGPROB, 1).toFixed(2)}`;
const turnText = (turn) => turn.tokens.join("");
const replies = (episode) => episode.segments.flat().filter((turn) => turn.logprobs);
const sampledCount = (episode) => sum(replies(episode).map((turn) => turn.tokens.length));

// A character that spans several tokens is shown once, with the sum of their logprobs.
function visibleTokens({ tokens, logprobs }) {
  const visible = [];
  let first = 0;
  tokens.forEach((text, index) => {
    if (!text) return;
    visible.push({ text, logprob: sum(logprobs.slice(first, index + 1)), count: index + 1 - first });
    first = index + 1;
  });
  return visible;
}

// The style sheet draws each mark, so a copy of the text has none.
function withMarks(text) {
  return text.split(INVISIBLE).map((part) => {
    if (!INVISIBLE.test(part)) return part;
    const code = `U+${part.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
    return el("span", { class: "invisible", "data-mark": INVISIBLE_MARKS[part] ?? code }, part);
  });
}

function tokenView({ text, logprob, count }) {
  const attributes = { class: "token", style: shade(logprob), "data-logprob": logprob, "data-count": count };
  return el("span", attributes, withMarks(text));
}

// Draws the pieces of a text, and puts those inside a box into it. A piece that straddles a box's edge is cut in two.
function boxed(pieces, boxes, draw) {
  const waiting = [...pieces].reverse();
  let position = 0;
  function drawUpTo(end) {
    const nodes = [];
    while (waiting.length && position < end) {
      const piece = waiting.pop();
      const text = piece.text.slice(0, end - position);
      if (text !== piece.text) waiting.push({ ...piece, text: piece.text.slice(text.length) });
      nodes.push(draw({ ...piece, text }));
      position += text.length;
    }
    return nodes;
  }
  const nodes = boxes.map(({ start, end, label }) => [
    drawUpTo(start),
    el("span", { class: "markup", "data-label": label }, drawUpTo(end)),
  ]);
  return [nodes, drawUpTo(Infinity)];
}

function turnView(kind, label, turn, body) {
  const facts = `${counted(turn.tokens.length, "token")} · ${kind === "trained" ? "trained" : "not trained"}`;
  const title = el("h4", {}, label, dim(facts));
  return el("div", { class: `turn ${kind}` }, title, el("pre", {}, body));
}

function contextView(turn, label) {
  const body = boxed([{ text: turnText(turn) }], turn.boxes, (piece) => piece.text);
  return turnView("context", label, turn, body);
}

function replyView(turn, label, isTrained) {
  const body = boxed(visibleTokens(turn), turn.boxes, tokenView);
  return turnView(isTrained ? "trained" : "untrained", label, turn, body);
}

function segmentViews({ segments, why_untrained }) {
  const views = [];
  let replyNumber = 0;
  segments.forEach((turns, index) => {
    if (index > 0)
      views.push(note(`The history was rewritten: context ${index + 1} of ${segments.length} starts here.`));
    for (const turn of turns) {
      if (turn.logprobs) {
        replyNumber += 1;
        const fault = turn.advantage === null ? "" : `, malformed: advantage ${signed(turn.advantage)}`;
        views.push(replyView(turn, `Model, turn ${replyNumber}${fault}`, !why_untrained));
      } else {
        views.push(contextView(turn, turn === turns[0] ? "Prompt" : "Environment"));
      }
    }
  });
  return views;
}

function showTokenTip(event) {
  const token = event.target.closest(".token");
  if (!token) return hideTip();
  const logprob = Number(token.dataset.logprob);
  const count = Number(token.dataset.count);
  const title = JSON.stringify(token.textContent) + (count > 1 ? ` (${count} tokens)` : "");
  showTip(event, el("b", {}, title), `logprob ${number(logprob)} · probability ${percent(Math.exp(logprob), 1)}`);
}

function episodeFacts(episode) {
  const facts = { Row: episode.row, Group: episode.group, Status: episode.status, Reward: number(episode.reward) };
  if (episode.env_reward !== episode.reward) facts["Before shaping"] = number(episode.env_reward);
  if (episode.why_untrained !== "validation") facts.Advantage = signed(episode.advantage);
  if (episode.dataset) facts.Dataset = episode.dataset;
  facts["Policy version"] = episode.policy_version;
  if (episode.agent) facts.Agent = episode.agent;
  const entries = Object.entries(facts).map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value)));
  return el("dl", {}, entries);
}

function transcript(episode) {
  const reason = episode.why_untrained;
  return [
    episodeFacts(episode),
    verdictView(episode),
    reason && note(`Not trained: ${WHY_UNTRAINED[reason] ?? reason}.`),
    episode.error && errorView(episode.error),
    el("div", { onpointermove: showTokenTip, onpointerleave: hideTip }, segmentViews(episode)),
  ];
}

function tokenLegend() {
  const sample = (logprob) => el("span", { class: "token", style: shade(logprob) }, logprob);
  const ramp = (kind) => el("span", { class: kind }, [0, -1, -2, -3, -5].map(sample));
  const parts = ["Logprob of trained tokens", ramp("trained"), "of untrained ones", ramp("untrained")];
  return el("div", { class: "legend" }, parts);
}

// One episode, turn by turn and token by token.

const REPLY_MARKUP = /<(tool_call|think)>[^]*?(?:<\/\1>|$)|^\s*(?:<\|python_tag\|>)?\{\s*"name"\s*:[^]*\}/g;
const CONTEXT_MARKUP = /<(tool_response)>[^]*?<\/\1>/g;
const MARKUP_LABELS = { tool_call: "Tool call", think: "Thinking", tool_response: "Tool result" };
const DARKEST_LOGPROB = -5;

const shade = (logprob) => `--shade:${Math.min(logprob / DARKEST_LOGPROB, 1).toFixed(2)}`;
const replies = (episode) => episode.segments.flat().filter((turn) => turn.logprobs);
const sampledCount = (episode) => sum(replies(episode).map((turn) => turn.tokens.length));

// A character that spans several tokens is shown once, with the sum of their logprobs.
function visibleTokens({ tokens, logprobs }) {
  const visible = [];
  let [logprob, count] = [0, 0];
  tokens.forEach((text, index) => {
    logprob += logprobs[index];
    count += 1;
    if (!text) return;
    visible.push({ text, logprob, count });
    [logprob, count] = [0, 0];
  });
  return visible;
}

// The text as consecutive stretches, of which the matches of `pattern` have a label.
function stretches(text, pattern) {
  const found = [];
  let at = 0;
  for (const match of text.matchAll(pattern)) {
    found.push(
      { length: match.index - at },
      { length: match[0].length, label: MARKUP_LABELS[match[1] ?? "tool_call"] },
    );
    at = match.index + match[0].length;
  }
  return [...found, { length: text.length - at }];
}

// Labelled stretches go into boxes. A token that straddles a box's edge is cut in two.
function turnBody(turn) {
  const text = turn.tokens.join("");
  const queue = (turn.logprobs ? visibleTokens(turn) : [{ text }]).reverse();
  return stretches(text, turn.logprobs ? REPLY_MARKUP : CONTEXT_MARKUP).map(({ length, label }) => {
    const nodes = [];
    for (let left = length; left > 0;) {
      const { text, logprob, count } = queue.pop();
      if (text.length > left) queue.push({ text: text.slice(left), logprob, count });
      const colored = count && { class: "token", style: shade(logprob), "data-logprob": logprob, "data-count": count };
      nodes.push(el("span", colored ?? {}, text.slice(0, left)));
      left -= text.length;
    }
    return label ? el("span", { class: "markup", "data-label": label }, nodes) : nodes;
  });
}

function turnView(turn, label, trained) {
  const kind = !turn.logprobs ? "context" : trained ? "trained" : "untrained";
  const facts = `${counted(turn.tokens.length, "token")} · ${kind === "trained" ? "trained" : "not trained"}`;
  const title = el("h4", {}, label, el("span", { class: "dim" }, facts));
  return el("div", { class: `turn ${kind}` }, title, el("pre", {}, turnBody(turn)));
}

function tokenTip(event) {
  const { logprob, count } = event.target.dataset;
  if (logprob === undefined) return hideTip();
  const title = JSON.stringify(event.target.textContent) + (count > 1 ? ` (${count} tokens)` : "");
  showTip(
    event,
    el("b", {}, title),
    `logprob ${number(Number(logprob))} · probability ${percent(Math.exp(logprob), 1)}`,
  );
}

function whyUntrained(episode) {
  if (episode.status === "failed") return "it failed";
  if (!sampledCount(episode)) return "nothing was sampled";
  if (episode.status === "filtered") return "it was masked, or its group was filtered";
  return episode.advantage === null ? "truncated episodes are filtered" : "an advantage of 0 gives no gradient";
}

function transcript(episode) {
  const facts = {
    Row: episode.row,
    Group: episode.group,
    Status: episode.status,
    Reward: number(episode.reward),
    ...(episode.env_reward !== episode.reward && { "Before shaping": number(episode.env_reward) }),
    Advantage: signed(episode.advantage),
    "Policy version": episode.policy_version,
    ...(episode.agent && { Agent: episode.agent }),
  };
  let reply = 0;
  const label = (turn, index) => (turn.logprobs ? `Model, turn ${++reply}` : index ? "Environment" : "Prompt");
  const segments = episode.segments.map((turns, index) => [
    index > 0 && note(`The history was rewritten: context ${index + 1} of ${episode.segments.length} starts here.`),
    turns.map((turn, position) => turnView(turn, label(turn, position), episode.trained)),
  ]);
  return [
    el(
      "dl",
      {},
      Object.entries(facts).map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))),
    ),
    !(episode.trained && sampledCount(episode)) && note(`Not trained: ${whyUntrained(episode)}.`),
    episode.error && el("pre", { class: "error" }, episode.error),
    el("div", { onpointermove: tokenTip, onpointerleave: hideTip }, segments),
  ];
}

function tokenLegend() {
  const ramp = (kind) =>
    el(
      "span",
      { class: kind },
      [0, -1, -2, -3, -5].map((x) => el("span", { class: "token", style: shade(x) }, x)),
    );
  return el(
    "div",
    { class: "legend" },
    "Logprob of trained tokens",
    ramp("trained"),
    "of untrained ones",
    ramp("untrained"),
  );
}

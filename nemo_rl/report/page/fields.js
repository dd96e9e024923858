// What the verifier said of an episode, and conditions on it.

const COMPARISONS = {
  "<=": (a, b) => a <= b,
  ">=": (a, b) => a >= b,
  "!=": (a, b) => a !== b,
  "<": (a, b) => a < b,
  ">": (a, b) => a > b,
  "=": (a, b) => a === b,
};

// The reward, its parts and the verifier's result, by their names in a rollout record.
function fieldsOf({ reward, rewards, info }) {
  const named = (prefix, entries) => entries.map(([name, value]) => [`${prefix}.${name}`, value]);
  return new Map([["reward", reward], ...named("rewards", rewards), ...named("info", info)]);
}

// A condition is a number, perhaps after a comparison; or a text that the value must contain.
function meets(value, condition) {
  if (value === undefined || value === null) return false;
  const [, sign, rest] = condition.trim().match(/^(<=|>=|!=|<|>|==?)?\s*(.*)$/s);
  const isNumber = (text) => String(text).trim() !== "" && Number.isFinite(Number(text));
  if (isNumber(rest) && isNumber(value)) return (COMPARISONS[sign] ?? COMPARISONS["="])(Number(value), Number(rest));
  return String(value).toLowerCase().includes(condition.trim().toLowerCase());
}

function verdictView({ rewards, info }) {
  const part = ([name, value]) => el("span", { class: "chip" }, dim(`${name} `), number(value, 3));
  const entry = ([name, value]) => el("div", {}, dim(`${name}: `), value);
  return [
    rewards.length > 0 && el("div", { class: "chips parts" }, rewards.map(part)),
    info.length > 0 && el("pre", { class: "info" }, info.map(entry)),
  ];
}

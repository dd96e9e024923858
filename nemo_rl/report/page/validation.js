// The last validation, as a table by dataset.

// The prefixes of the run's validation scores, with a name for each: that of all the rows, and then each dataset's.
function scopes(scores) {
  const datasets = Object.keys(scores).flatMap((metric) => metric.match(/^(?!rewards\/)(.+)\/num_samples$/s)?.[1] ?? []);
  const own = datasets.map((name) => [`${name}/`, name]);
  return own.length === 1 ? own : [["", "All"], ...own];
}

function meanWithError(scores, prefix) {
  const error = scores[`${prefix}standard_error`];
  return [number(scores[`${prefix}accuracy`], 3), error !== undefined && dim(` ± ${number(error, 2)}`)];
}

function showValidation(run) {
  const title = heading("Validation", run);
  if (!run.scores) return fill(byId("validation"), title, note("The run has not validated."));
  const { first, last } = run.scores;
  const ends = first.step === last.step ? [last] : [first, last];
  const rows = scopes(last.scores);
  const sizes = new Set(Object.keys(last.scores).flatMap((metric) => metric.match(/pass@\d+$/) ?? []));
  const others = [...sizes, ...Object.keys(last.scores).filter((metric) => metric.startsWith("rewards/"))];
  const header = ["Dataset", "Rows", ...ends.map(({ step }) => `Mean at step ${step}`), ...others];
  const cells = ([prefix, name]) => [
    name,
    number(last.scores[`${prefix}num_rows`]),
    ...ends.map(({ scores }) => meanWithError(scores, prefix)),
    ...others.map((metric) => number(last.scores[prefix + metric], 3)),
  ];
  const explanation = note(`± is the standard error over prompts. The other columns are those of step ${last.step}.`);
  fill(byId("validation"), title, card(table(header, rows.map(cells)), explanation));
}

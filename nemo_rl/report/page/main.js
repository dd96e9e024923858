// The summary, the curves and the config compare all the runs. The other sections show one at a time.

const runs = JSON.parse(byId("data").textContent);

function showRun(index) {
  for (const show of [showValidation, showTime, showPrompts, showFailures, showRollouts]) show(runs[index]);
}

document.title = `${runs.map((run) => run.name).join(", ")} · GRPO report`;
if (runs.length > 1) {
  const names = runs.map((run, index) => [index, run.name]);
  fill(byId("run-picker"), select("Run", names, showRun));
}
showSummary(runs);
showCurves(runs);
showConfig(runs);
showRun(0);

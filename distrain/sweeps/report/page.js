// Sorts and filters the tables of report.html, and draws its figures with plotly.js.
// A point's `customdata` is its trial, and its `text` an index into `labels`.
"use strict";

const { figures, labels } = JSON.parse(document.getElementById("data").textContent);
const trials = document.getElementById("trials");
const drawn = new Map(); // each figure's element, once it has come into view
let matching = null; // the trials that the filter lets through, if there is one
let chosen = null;

// Tables

const numberIn = (cell) => Number(cell.dataset.number ?? NaN);

function sortBy(heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const body = heading.closest("table").tBodies[0];
  const collator = new Intl.Collator(undefined, { numeric: true });
  const entries = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex], number = numberIn(cell), text = cell.textContent;
    const isMissing = text === "-" || text === "nan"; // those come last, either way
    return { row, number, text, kind: isMissing ? 2 : Number(isNaN(number)) };
  });
  entries.sort(
    (a, b) => a.kind - b.kind || sign * (a.kind ? collator.compare(a.text, b.text) : a.number - b.number),
  );
  body.append(...entries.map((entry) => entry.row));
}

const COMPARISONS = {
  "<": (cell, text) => numberIn(cell) < Number(text),
  ">": (cell, text) => numberIn(cell) > Number(text),
  "<=": (cell, text) => numberIn(cell) <= Number(text),
  ">=": (cell, text) => numberIn(cell) >= Number(text),
  "=": (cell, text) => numberIn(cell) === Number(text) || cell.textContent.toLowerCase() === text,
  "!=": (cell, text) => !COMPARISONS["="](cell, text),
};

// `lr<0.01` compares a column. Any other word must occur in one of the row's cells.
function testOf(term) {
  const [, name, operator, text] = term.match(/^(.+?)(<=|>=|!=|<|>|=)(.+)$/) ?? [];
  const column = [...trials.tHead.rows[0].cells].findLastIndex(
    (heading) => heading.textContent.toLowerCase().replaceAll(" ", "_") === name,
  );
  if (column >= 0) return (row) => COMPARISONS[operator](row.cells[column], text);
  return (row) => [...row.cells].some((cell) => cell.textContent.toLowerCase().includes(term));
}

function filterBy(query) {
  const terms = query.toLowerCase().replace(/\s*([<>!]=|[<>=])\s*/g, "$1").split(/\s+/);
  const tests = terms.filter(Boolean).map(testOf), rows = [...trials.tBodies[0].rows];
  for (const row of rows) row.hidden = !tests.every((test) => test(row));
  const found = rows.filter((row) => !row.hidden).map((row) => Number(row.dataset.trial));
  matching = tests.length ? new Set(found) : null;
  document.getElementById("count").textContent = `${found.length} of ${rows.length}`;
  redraw();
}

function choose(trial) {
  chosen = trial === chosen ? null : trial;
  for (const row of trials.tBodies[0].rows) {
    if (row.classList.toggle("chosen", Number(row.dataset.trial) === chosen)) {
      const box = trials.parentNode; // and not the page, which would leave the figure
      const isInView = row.offsetTop > box.scrollTop && row.offsetTop < box.scrollTop + box.clientHeight;
      if (!isInView) box.scrollTop = row.offsetTop - box.clientHeight / 2;
    }
  }
  redraw();
}

// Figures

function only(trace, isWanted) {
  const y = trace.y.map((value, i) => (isWanted(trace.customdata[i]) ? value : null));
  return { ...trace, y, text: trace.text.map((index) => labels[index]), visible: y.some((v) => v !== null) };
}

function tracesOf(figure) {
  const traces = figure.data.map((trace) =>
    trace.customdata ? only(trace, (trial) => !matching || matching.has(trial)) : trace,
  );
  const style = { line: { color: "#111", width: 3 }, marker: { color: "#ffc400", size: 10, line: { width: 2 } } };
  const marked = figure.data
    .filter((trace) => chosen !== null && trace.customdata?.includes(chosen))
    .map((trace) => ({ ...only(trace, (trial) => trial === chosen), ...style, showlegend: false }));
  return [...traces, ...marked];
}

function draw(element) {
  const figure = drawn.get(element);
  return Plotly.react(element, tracesOf(figure), figure.layout, {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "resetScale2d", "toImage"]],
  });
}

let timer;
function redraw() {
  clearTimeout(timer); // not at each key that is typed
  timer = setTimeout(() => drawn.forEach((_, element) => draw(element)), 100);
}

// A sweep may search hundreds of keys, so a figure is drawn only when it is needed.
async function reveal(element) {
  if (drawn.has(element)) return;
  drawn.set(element, figures[element.dataset.figure]);
  await draw(element);
  element.on("plotly_click", ({ points }) => choose(points[0].customdata ?? null));
}

const observer = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && reveal(entry.target)),
  { rootMargin: "300px" },
);
const charts = document.querySelectorAll(".chart");
charts.forEach((element) => observer.observe(element));
addEventListener("beforeprint", () => charts.forEach(reveal));

for (const heading of document.querySelectorAll("thead th")) {
  heading.addEventListener("click", () => sortBy(heading));
}
document.getElementById("filter")?.addEventListener("input", (event) => filterBy(event.target.value));
trials?.tBodies[0].addEventListener("click", (event) => {
  choose(Number(event.target.closest("tr").dataset.trial));
});

// The browser's side of the explorer: the address, the sliders' labels, and every request for a page or a drawing.
// Dash's own requests would neither report a failure nor try again.

const RETRY_MS = 1500, PATIENCE_MS = 60000;
const SLOW_MS = 400; // a quicker redraw shows no bar
const ADDRESS_DELAY_MS = 100; // browsers refuse an address that changes at every step of a drag

// The stay on one page: whether it is `open` yet, the `query` of its settings, and whether it is `drawing`.
let visit = {};

const set = (id, properties) => dash_clientside.set_props(id, properties);

// The server's answer, or else null: if the visit has ended, or after a message and a pause.
async function ask(route, page, query) {
  const own = visit, parameters = new URLSearchParams(query);
  parameters.set("page", page);
  const response = await fetch(`${route}?${parameters}`, {signal: AbortSignal.timeout(PATIENCE_MS)}).catch(() => null);
  const answer = response?.ok ? await response.json().catch(() => null) : null;
  if (own !== visit) return null;
  const cause = response?.ok === false
    ? `failed with error ${response.status}. Its terminal says why, and other settings may work.`
    : "does not answer. If it has stopped, run “widelimit explore” again, on the same port.";
  const failure = document.getElementById("failure");
  const text = answer ? "" : `The explorer ${cause} This page keeps trying.`;
  if (failure.textContent !== text) failure.textContent = text; // or a screen reader would repeat it
  if (!answer) await new Promise(resolve => setTimeout(resolve, RETRY_MS));
  return answer;
}

async function openPage() {
  const own = visit;
  while (own === visit) {
    const answer = await ask("/_layout", location.pathname, location.search);
    if (!answer) continue;
    document.title = answer.title;
    own.open = true;
    return answer.contents;
  }
  return dash_clientside.no_update;
}

function leavePage() {
  visit = {};
  set("address", {data: performance.now()}); // any new value makes Dash call openPage
}

// Returns the sliders' labels. A slider's value is an index of its `positions`, and a choice's is its text.
function followControls(page, controls, values) {
  const own = visit, query = new URLSearchParams(), labels = [];
  controls.forEach(({name, label, positions}, at) => {
    query.set(name, positions ? positions[values[at]] : values[at]);
    // Dash's controls take no ARIA attributes.
    const control = document.getElementById(`${page}-${name}`);
    control.setAttribute("aria-label", label);
    if (!positions) return;
    labels.push(query.get(name).replace("-", "−"));
    control.setAttribute("aria-valuetext", labels.at(-1));
  });
  if (own.open) {
    clearTimeout(own.timer);
    own.query = query;
    own.timer = setTimeout(() => own === visit && writeAddress(), ADDRESS_DELAY_MS);
    if (!own.drawing) redraw(page, own);
  }
  return labels;
}

function writeAddress() {
  if (visit.query) history.replaceState(null, "", `?${visit.query}`);
}

// One request at a time, always for the newest settings, so that a drag leaves no queue behind.
async function redraw(page, own) {
  own.drawing = true;
  set("results", {className: "busy"});
  showProgress({});
  while (own === visit && own.drawing) {
    const query = own.query;
    const slow = setTimeout(() => own === visit && set("results", {className: "busy slow"}), SLOW_MS);
    const answer = await ask("/_drawing", page, query);
    clearTimeout(slow);
    if (!answer) continue;
    showProgress(answer);
    if (!answer.figures) continue;
    answer.figures.forEach((figure, at) => set(`${page}-plot${at}`, {figure}));
    set("finding", {children: answer.finding});
    own.drawing = query !== own.query;
    set("results", {className: own.drawing ? "busy" : ""});
  }
}

function showProgress({done, total, work}) {
  const count = number => number.toLocaleString("en");
  const label = document.getElementById("work"), bar = document.getElementById("bar");
  label.textContent = work ? `${work}: ${count(done)} of ${count(total)} steps` : "Computing…";
  if (work) bar.value = done / total;
  else bar.removeAttribute("value");
}

// A tab changes the page without loading Plotly again.
addEventListener("click", event => {
  const link = event.target.closest("nav a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  writeAddress();
  history.pushState(null, "", link.href);
  leavePage();
});
addEventListener("popstate", leavePage);

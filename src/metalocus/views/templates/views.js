// Brings to life what parts.html lays out. Each output of a notebook holds all of this, and relies on no other.
const FORMULA = new RegExp({{ FORMULA | tojson }});

const inflated = packed => new Response(
  new Blob([Uint8Array.from(atob(packed), c => c.charCodeAt(0))]).stream().pipeThrough(new DecompressionStream("gzip")));

const add = (parent, tag, fields) => parent.appendChild(Object.assign(document.createElement(tag), fields));

// Whichever output first needs a version of a library unpacks its copy, for all the outputs on the page.
function library(name) {
  const {version, exported, packed} = LIBRARIES[name];
  return (window.metalocus ||= {})[`${name} ${version}`] ||= inflated(packed).text().then(code =>
    // Shadowing `define` keeps a page's RequireJS out of it.
    new Function("module", "define", `${code}\n;return ${exported};`)({exports: {}}));
}

// A pasted cell or a second view of an output is a copy with the same `name`, so that cannot be an id.
function start(name) {
  for (const root of document.getElementsByClassName(name)) {
    if (root.isStarted) continue;
    root.isStarted = true;
    root.querySelectorAll(".hint").forEach(hint => hint.remove());
    root.querySelectorAll("[hidden]").forEach(control => control.hidden = false);
    root.querySelectorAll("[data-chart]").forEach(chart);
    root.querySelectorAll("[data-table]").forEach(downloadOnClick);
    root.querySelectorAll(".answer").forEach(tokenTips);
  }
}

function downloadOnClick(button) {
  button.onclick = async () => {
    const {columns, data} = await inflated(button.dataset.table).json();
    download(button.dataset.name, columns, data);
  };
}

function download(name, columns, rows) {
  const cell = value => typeof value === "string" ? `"${value.replace(FORMULA, "'").replaceAll('"', '""')}"` : value ?? "";
  const lines = [columns, ...rows].map(row => row.map(cell).join(",") + "\r\n");
  saveFile(`${name}.csv`, new Blob(["\ufeff", ...lines], {type: "text/csv"}));
}

function saveFile(name, blob) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), {href, download: name}).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

// A token's title needs a mouse. A tap or the arrow keys show it too.
function tokenTips(answer) {
  const tokens = [...answer.children], tip = add(answer, "output", {className: "tip"});
  let chosen;
  function choose(token) {
    chosen?.classList.remove("chosen");
    chosen = token;
    tip.textContent = token?.title ?? "";
    if (!token) return;
    token.classList.add("chosen");
    tip.style.left = 0;  // so that it is measured unsqueezed
    tip.style.left = `${Math.max(0, Math.min(token.offsetLeft, answer.clientWidth - tip.offsetWidth))}px`;
    tip.style.top = `${token.offsetTop - tip.offsetHeight - 2}px`;
  }
  answer.tabIndex = 0;
  answer.onclick = ({target}) => choose(tokens.find(token => token === target));
  answer.onblur = () => choose();
  answer.onkeydown = event => {
    const step = {ArrowLeft: -1, ArrowRight: 1}[event.key];
    if (!step) return;
    event.preventDefault();
    choose(tokens[tokens.indexOf(chosen) + step] ?? chosen);
  };
}

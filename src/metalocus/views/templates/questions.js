// The report's table of questions. What it shows is kept in the browser's history, so Back brings it back.
async function questionTable(packed, darkest) {
  const PAGE = 25, SHOWN = 7, GROUP = 5, ENTROPY = 6, PASSAGE = 7, TOKENS = 8;
  const part = id => document.getElementById(id), headings = [...document.querySelectorAll("#questions-table th")];
  const {columns, data: rows} = await inflated(packed).json();
  const plain = text => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/[‘’]/g, "'");
  const collator = new Intl.Collator(undefined, {numeric: true});
  let state = {search: "", group: "", column: 0, order: 1, start: 0}, found = rows, searchable;

  function find() {
    const words = plain(state.search).split(/\s+/).filter(Boolean);
    if (words.length) searchable ||= rows.map(row => plain(row.slice(1, GROUP).join("\n")));
    const number = state.search.match(/^\s*(?:row|#)?\s*(\d[\d,]*)\s*$/i)?.[1], numbered = number && rows[Number(number.replaceAll(",", ""))];
    const matches = (row, at) => row === numbered || words.every(word => searchable[at].includes(word));
    found = rows.filter((row, at) => (!state.group || row[GROUP] === state.group) && matches(row, at));
    const compare = (a, b) => typeof a === "number" ? a - b : collator.compare(a ?? "", b ?? "");
    found.sort((a, b) => (b === numbered) - (a === numbered) || state.order * compare(a[state.column], b[state.column]));
  }

  function show() {
    const {start} = state, end = Math.min(start + PAGE, found.length);
    part("rows").replaceChildren();
    for (const row of found.slice(start, end)) {
      const line = Object.assign(part("rows").insertRow(), {tabIndex: 0, title: "Open this answer's tokens"});
      headings.forEach((heading, at) => {
        const cell = add(line, "td", {textContent: at === ENTROPY ? row[at]?.toFixed(3) : row[at]});
        cell.dataset.heading = heading.textContent;
      });
      line.onclick = () => getSelection().isCollapsed && toggle(line, row);
      line.addEventListener("keydown", event => event.key === "Enter" && toggle(line, row));
    }
    const orders = {1: "ascending", "-1": "descending"};
    headings.forEach((heading, at) => heading.ariaSort = at === state.column ? orders[state.order] : "none");
    part("count").textContent = `${Math.min(start + 1, end)}–${end} of ${found.length.toLocaleString("en")}`;
    part("back").disabled = start === 0;
    part("next").disabled = end === found.length;
    history.replaceState(state, "");
  }

  function toggle(line, row) {
    if (line.nextSibling?.className === "opened") return line.nextSibling.remove();
    const opened = Object.assign(part("rows").insertRow(line.sectionRowIndex + 1), {className: "opened"});
    const cell = add(opened, "td", {colSpan: SHOWN});
    if (row[PASSAGE]) add(cell, "p", {className: "quiet", textContent: row[PASSAGE]});
    const answer = add(cell, "p", {className: "answer"});
    for (const [text, entropy, probability] of row[TOKENS]) {
      const title = `entropy ${entropy} nats, probability ${(100 * probability).toFixed(1)}%`;
      add(answer, "span", {title, textContent: text.replaceAll("\n", "↵\n")}).style.setProperty("--doubt", entropy / darkest);
    }
    tokenTips(answer);
    const key = "The darker a token, the more the model doubted. Click or tap one for its numbers.";
    const none = row[3] ? `This page does not hold its tokens. Use metalocus.show_tokens(cache, ${row[0]}).` : "The answer is empty.";
    add(cell, "p", {className: "quiet", textContent: row[TOKENS].length ? key : none});
  }

  function change(changes) {
    state = {...state, start: 0, ...changes};
    if (part("search").value !== state.search) part("search").value = state.search;
    part("group").value = state.group;
    find();
    show();
  }

  function turn(pages) {
    state.start += pages * PAGE;
    show();
    part("search").scrollIntoView({block: "nearest"});
  }

  part("search").oninput = part("group").oninput = () => change({search: part("search").value, group: part("group").value});
  headings.forEach((heading, at) => heading.onclick = () => change({column: at, order: at === state.column ? -state.order : 1}));
  part("sure").onclick = () => change({search: "", group: part("group").options[2].value, column: ENTROPY, order: 1});
  part("back").onclick = () => turn(-1);
  part("next").onclick = () => turn(1);
  part("save").onclick = () => download("questions", columns.slice(0, SHOWN), found.map(row => row.slice(0, SHOWN)));
  addEventListener("popstate", () => change(history.state ?? state));
  change(history.state ?? {search: part("search").value, group: part("group").value});
}

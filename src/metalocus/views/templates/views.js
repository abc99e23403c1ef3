// Draws what parts.html lays out. Every output of a notebook holds this script, and the first to run stands.
window.metalocus ||= {};
window.metalocus.views ||= (() => {
  const FORMULA = new RegExp({{ FORMULA | tojson }});
  const PATIENCE = 4000;  // milliseconds, before a missing library is explained

  const inflated = packed => new Response(
    new Blob([Uint8Array.from(atob(packed), c => c.charCodeAt(0))]).stream().pipeThrough(new DecompressionStream("gzip")));

  function carry(name, exported, packed) {
    window.metalocus[name] ||= inflated(packed).text().then(code =>
      // Shadowing `define` keeps a page's RequireJS out of it.
      new Function("module", "define", `${code}\n;return ${exported};`)({exports: {}}));
    dispatchEvent(new Event(`metalocus-${name}`));
  }

  // In a notebook, another output may carry the library, and may be drawn later than this one.
  async function library(name, box) {
    if (!window.metalocus[name]) {
      const timer = setTimeout(() => box.textContent = "This figure is drawn by a library in the output of the first " +
        "cell that showed a result. Run that cell again, or restart the kernel and run all cells.", PATIENCE);
      await new Promise(resolve => addEventListener(`metalocus-${name}`, resolve, {once: true}));
      clearTimeout(timer);
      box.textContent = "";
    }
    return window.metalocus[name];
  }

  // One figure at a time, those on the screen first, so that the page answers while it draws.
  const waiting = new Map();
  const onScreen = box => box.getBoundingClientRect().bottom > 0 && box.getBoundingClientRect().top < innerHeight;
  async function drawInTurn(box, draw) {
    waiting.set(box, draw);
    if (waiting.size > 1) return;
    while (waiting.size) {
      await new Promise(resolve => setTimeout(resolve, 30));
      const boxes = [...waiting.keys()], next = boxes.find(onScreen) || boxes[0];
      await waiting.get(next)().catch(reportError);
      waiting.delete(next);
    }
  }

  async function chart(root, name, packed) {
    const box = root.querySelector(".plot"), choice = root.querySelector(".choice");
    const {figures, picker} = await inflated(packed).json();
    const layoutOf = figure => box.offsetWidth < figure.layout.meta.least_width ? figure.stacked : figure.layout;
    const chosen = () => figures[choice?.selectedIndex ?? 0];
    box.style.height = `${layoutOf(chosen()).height}px`;
    const Plotly = await library("plotly", box);
    let shown;
    async function draw() {
      if (shown === layoutOf(chosen())) return Plotly.relayout(box, {width: box.offsetWidth});
      shown = layoutOf(chosen());
      box.style.height = `${shown.height}px`;
      const filename = [name, ...(choice?.selectedIndex ? choice.value.match(/[\p{L}\p{N}]+/gu) : [])].join("-");
      const config = {displaylogo: false, typesetMath: false, showSendToCloud: false};
      const layout = {...structuredClone(shown), width: box.offsetWidth || undefined};  // it may be hidden as yet
      await Plotly.react(box, structuredClone(chosen().data), layout, {...config, toImageButtonOptions: {format: "svg", filename}});
    }
    drawInTurn(box, async () => {
      await draw();
      let width = box.offsetWidth;
      new ResizeObserver(() => width !== box.offsetWidth && (width = box.offsetWidth) && draw()).observe(box);
      choice?.addEventListener("change", draw);
      if (picker) heads(root, box, picker);
    });
  }

  async function heads(root, box, {heads, sides}) {
    const choice = root.querySelector(".head"), places = root.querySelectorAll(".side .pattern");
    const vis = await library("circuitsvis", places[0]);
    const weights = await Promise.all(sides.map(async side => new Uint8Array(await inflated(side.packed).arrayBuffer())));
    const views = sides.map((_, side) => places[side].appendChild(document.createElement("div")));
    function open() {
      sides.forEach(({tokens}, side) => {
        const n = tokens.length, start = heads.indexOf(choice.value) * n * n;
        const attention = tokens.map((_, row) => tokens.map((_, key) => (weights[side][start + row * n + key] / 255) ** 2));
        const view = Object.assign(document.createElement("div"), {id: `${root.id}-${side}`, className: "circuits-vis"});
        views[side].replaceChildren(view);
        vis.render(view.id, vis.AttentionPattern, {attention, tokens});
      });
    }
    choice.addEventListener("change", open);
    box.on("plotly_click", ({points: [point]}) => {
      const head = point.customdata;
      root.querySelector(".absent").textContent = heads.includes(head) ? "" : `Head ${head} was not kept.`;
      if (!heads.includes(head)) return;
      choice.value = head;
      open();
      choice.scrollIntoView({block: "nearest", behavior: "smooth"});
    });
    open();
  }

  function download(name, columns, rows) {
    const cell = value => typeof value === "string" ? `"${value.replace(FORMULA, "'").replaceAll('"', '""')}"` : value ?? "";
    const lines = [columns, ...rows].map(row => row.map(cell).join(",") + "\r\n");
    const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], {type: "text/csv"}));
    Object.assign(document.createElement("a"), {href, download: `${name}.csv`}).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  }

  function table(button, name, packed) {
    button.onclick = async () => {
      const {columns, data} = await inflated(packed).json();
      download(name, columns, data);
    };
  }

  return {inflated, carry, chart, table, download};
})();

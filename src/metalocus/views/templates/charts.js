// Figures, and the attention patterns that a click on a head opens.
const DOUBLE_CLICK = 450;  // milliseconds
const PRINTED_WIDTH = 840;  // pixels, which views.css then scales to the paper
const BORDER = 2;  // pixels that a hover's outline needs
const SMALL_LABELS = 0.8;  // of their usual size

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

async function chart(root) {
  const box = root.querySelector(".plot"), choice = root.querySelector(".choice");
  const {figures, picker} = await inflated(root.dataset.chart).json();
  const words = () => choice?.selectedIndex ? choice.value.match(/[\p{L}\p{N}]+/gu) ?? [] : [];
  const redraw = await plot(box, () => figures[choice?.selectedIndex ?? 0], () => [root.dataset.name, ...words()].join("-"));
  choice?.addEventListener("change", redraw);
  if (picker) heads(root.querySelector(".heads"), box, picker);
}

// Draws whatever `figure()` gives, and keeps it fitted to `box`. It returns a function that draws it afresh.
async function plot(box, figure, filename) {
  const layoutAt = width => width < figure().layout.meta.least_width ? figure().stacked : figure().layout;
  const widthOfBox = () => box.clientWidth || box._fullLayout?.width || PRINTED_WIDTH;  // it may be hidden
  box.style.minHeight = `${layoutAt(widthOfBox()).height}px`;
  const Plotly = await library("plotly");
  let shown;
  const withRoom = width => Math.max(width, shown.meta.narrowest);  // a figure whose labels need more scrolls

  function draw(width = widthOfBox(), data = structuredClone(figure().data)) {
    shown = layoutAt(width);
    box.style.minHeight = `${shown.height}px`;
    return Plotly.react(box, data, {...structuredClone(shown), width: withRoom(width)}, config());
  }
  const fit = width => shown !== layoutAt(width) ? draw(width)
    : withRoom(width) !== box.layout.width && Plotly.relayout(box, {width: withRoom(width)});
  // Plotly's own reset forgets the first ranges when a figure is drawn again.
  const unzoom = () => draw(widthOfBox(), box.data);
  async function save() {
    const svg = await Plotly.toImage(box, {format: "svg", imageDataOnly: true, width: null, height: null});
    saveFile(`${filename()}.svg`, new Blob([await withoutBitmaps(svg)], {type: "image/svg+xml"}));
  }
  const camera = {name: "Download plot as SVG", icon: Plotly.Icons.camera, click: save};
  const zoomButtons = ["zoom2d", "pan2d", {name: "Undo the zoom", icon: Plotly.Icons.home, click: unzoom}];
  const config = () => ({
    displaylogo: false, typesetMath: false, showTips: false, doubleClick: false,
    displayModeBar: true, modeBarButtons: [[camera, ...matchMedia("(any-pointer: fine)").matches ? zoomButtons : []]],
    toImageButtonOptions: {filename: filename()},
  });

  await new Promise(drawn => drawInTurn(box, async () => drawn(await draw())));
  onDoubleClick(box, event => {
    event.stopPropagation();  // or Plotly would begin a drag
    event.preventDefault();
    unzoom();
  });
  box.on("plotly_beforehover", () => {
    box.querySelector(".hoverlayer").removeAttribute("transform");  // Plotly lays a label out by measuring it on the screen
    queueMicrotask(() => fitHover(box));
  });
  // Kept from Plotly, a swipe scrolls the page and a pinch magnifies it. A tap still arrives, as a click.
  box.addEventListener("touchstart", event => event.stopPropagation(), {capture: true, passive: true});
  new ResizeObserver(() => matchMedia("print").matches || fit(widthOfBox())).observe(box);
  box.addEventListener("beforeprint", () => {
    fit(box.matches(".plot") ? PRINTED_WIDTH : PRINTED_WIDTH / 2);
    const {width, height} = box._fullLayout;
    box.querySelectorAll(".main-svg").forEach(layer => layer.setAttribute("viewBox", `0 0 ${width} ${height}`));
  });
  box.addEventListener("afterprint", () => {
    box.querySelectorAll(".main-svg").forEach(layer => layer.removeAttribute("viewBox"));
    fit(widthOfBox());
  });
  return () => draw();
}

// By the browser's count of clicks. Plotly times them itself, and misses a double-click when the page is busy.
function onDoubleClick(box, act) {
  box.addEventListener("mousedown", event => event.detail === 2 && event.target.matches(".drag") && act(event), {capture: true});
}

// One pair of listeners serves the whole page. Listeners of each output would keep a deleted one in memory.
window.metalocusPrinting ||= ["beforeprint", "afterprint"].map(type => addEventListener(type, () =>
  document.querySelectorAll(".metalocus .js-plotly-plot").forEach(box => box.dispatchEvent(new Event(type)))));

// Moves a hover's label into the visible part of its figure, and shrinks one that is larger than that.
function fitHover(box) {
  const layer = box.querySelector(".hoverlayer"), label = layer.getBBox();
  const seen = {x: box.scrollLeft + BORDER, y: 0, width: box.clientWidth - 2 * BORDER, height: box._fullLayout.height};
  const scale = Math.min(1, seen.width / label.width, seen.height / label.height);
  function shift(start, size) {
    const furthest = seen[start] + seen[size] - scale * label[size];
    return Math.max(seen[start], Math.min(label[start], furthest)) - scale * label[start];
  }
  layer.setAttribute("transform", `translate(${shift("x", "width")} ${shift("y", "height")}) scale(${scale})`);
}

async function heads(root, box, {heads, names, sides}) {
  const choice = root.querySelector(".head"), absent = root.querySelector(".absent"), places = root.querySelectorAll(".pattern");
  const chosen = () => heads.indexOf(choice.value);
  const weights = await Promise.all(sides.map(async side => new Uint8Array(await inflated(side.packed).arrayBuffer())));
  function patternOf(side, head) {
    const {tokens} = sides[side], n = tokens.length;
    return tokens.map((_, row) => tokens.map((_, key) => (weights[side][(head * n + row) * n + key] / 255) ** 2));
  }
  const redraws = sides.map(({figure: {data: [cells], layout}}, side) => {
    // Two patterns stand side by side as long as smaller labels let both be seen whole.
    const tickfont = {size: SMALL_LABELS * (layout.xaxis.tickfont?.size ?? layout.font.size)}, {narrowest} = layout.meta;
    const narrow = {...layout, xaxis: {...layout.xaxis, tickfont}, yaxis: {...layout.yaxis, tickfont}};
    narrow.meta = {narrowest: Math.ceil(SMALL_LABELS * narrowest)};
    layout.meta.least_width = narrowest;
    places[side].parentElement.style.setProperty("--narrowest", `${narrow.meta.narrowest}px`);
    function figure() {
      layout.annotations[0].text = names[chosen()];
      return {data: [{...cells, z: patternOf(side, chosen())}], layout, stacked: narrow};
    }
    return plot(places[side], figure, () => `attention-${names[chosen()]}-${side + 1}`);
  });
  function open() {
    absent.textContent = "";
    redraws.forEach(async redraw => (await redraw)());
  }
  choice.addEventListener("change", open);

  let scrolling;
  onDoubleClick(box, () => clearTimeout(scrolling));
  box.on("plotly_click", ({points: [{customdata: head}]}) => {
    if (!head) return;
    if (heads.includes(head)) {
      choice.value = head;
      open();
    } else {
      absent.textContent = `The attention of L${head.replace(".", "H")} was not kept.`;
    }
    // The page holds still until it is clear that this click does not begin a double-click.
    scrolling = setTimeout(() => root.scrollIntoView({block: "nearest", behavior: "smooth"}), DOUBLE_CLICK);
  });

  root.parentElement.querySelectorAll(".circuits-vis").forEach(async (view, side) => {
    const vis = await library("circuitsvis"), attention = heads.map((_, head) => patternOf(side, head));
    // circuitsvis looks its element up in the document, and a notebook takes cells out while they are far from the screen.
    await new Promise(attached => new ResizeObserver(() => view.clientWidth && attached()).observe(view));
    view.id = `text-${Math.random().toString(36).slice(2)}`;
    vis.render(view.id, vis.AttentionPatterns, {attention, tokens: sides[side].tokens, headLabels: names});
  });
}

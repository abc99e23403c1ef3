// Plotly puts a heatmap into an SVG as a bitmap, which converters blur. This redraws each bitmap as rectangles.
async function withoutBitmaps(svg) {
  const OVERLAP = 1.5;  // pixels that a rectangle reaches under the next ones, so that no seam shows between them
  const drawing = new DOMParser().parseFromString(svg, "image/svg+xml");

  async function pixelRows(url) {
    const bitmap = Object.assign(new Image(), {src: url});
    await bitmap.decode();
    const {width, height} = bitmap, canvas = new OffscreenCanvas(width, height).getContext("2d");
    canvas.drawImage(bitmap, 0, 0);
    const bytes = new DataView(canvas.getImageData(0, 0, width, height).data.buffer);
    const colour = pixel => bytes.getUint8(4 * pixel + 3) ? bytes.getUint32(4 * pixel) >>> 8 : null;
    return Array.from({length: height}, (_, y) => Array.from({length: width}, (_, x) => colour(y * width + x)));
  }

  // The start and stop of each stretch of equal items.
  function runs(items, equal) {
    const starts = [...items.keys()].filter(at => !at || !equal(items[at], items[at - 1]));
    return starts.map((start, at) => [start, starts[at + 1] ?? items.length]);
  }

  for (const image of drawing.querySelectorAll(".hm image")) {
    const [left, top, width, height] = ["x", "y", "width", "height"].map(name => image[name].baseVal.value);
    const rows = await pixelRows(image.href.baseVal);
    const across = width / rows[0].length, down = height / rows.length;
    const short = number => +number.toFixed(2);
    const cells = drawing.createElementNS(image.namespaceURI, "g");
    cells.setAttribute("transform", `translate(${left} ${top}) scale(${across} ${down})`);
    for (const [y, below] of runs(rows, (row, other) => row.every((colour, x) => colour === other[x]))) {
      for (const [x, next] of runs(rows[y], Object.is).filter(([x]) => rows[y][x] !== null)) {
        const coveredRight = rows[y][next] != null, coveredBelow = rows[below]?.slice(x, next).includes(null) === false;
        const wide = short(next - x + coveredRight * Math.min(OVERLAP / across, 1));
        const high = short(below - y + coveredBelow * Math.min(OVERLAP / down, 1));
        const cell = cells.appendChild(drawing.createElementNS(image.namespaceURI, "path"));
        cell.setAttribute("fill", `#${rows[y][x].toString(16).padStart(6, "0")}`);
        cell.setAttribute("d", `M${x} ${y}h${wide}v${high}H${x}`);
      }
    }
    image.replaceWith(cells);
  }
  return new XMLSerializer().serializeToString(drawing);
}

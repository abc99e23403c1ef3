// Runs in kaleido's page, after Plotly and vector.js. Kaleido makes a PDF by printing the SVG.
// With the printer's margins, a tall figure would shrink and a wide one would lose its last line.
document.head.insertAdjacentHTML("beforeend", "<style>@page { margin: 0 } img { display: block }</style>");

const toImage = Plotly.toImage;
Plotly.toImage = async (figure, options) => {
  if (options.format !== "svg") return toImage(figure, options);
  const svg = await withoutBitmaps(await toImage(figure, {...options, imageDataOnly: true}));
  return options.imageDataOnly ? svg : URL.createObjectURL(new Blob([svg], {type: "image/svg+xml"}));
};

// Runs in kaleido's page, after Plotly and vector.js. Kaleido makes a PDF by printing the SVG.
const toImage = Plotly.toImage;
Plotly.toImage = async (figure, options) => {
  if (options.format !== "svg") return toImage(figure, options);
  const svg = await withoutBitmaps(await toImage(figure, {...options, imageDataOnly: true}));
  return options.imageDataOnly ? svg : URL.createObjectURL(new Blob([svg], {type: "image/svg+xml"}));
};

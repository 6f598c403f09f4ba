// Draws each chart as it comes near the screen. Its figure is the JSON in the script after it.
const LEGEND_ROW_PIXELS = 21;
const LETTER_PIXELS = 7;
const SYMBOL_PIXELS = 50;

function legendHeight(figure, width) {
  const names = figure.data.filter((trace) => trace.showlegend).map((trace) => trace.name);
  const longest = Math.max(0, ...names.map((name) => name.length));
  const perRow = Math.max(Math.floor(width / (SYMBOL_PIXELS + LETTER_PIXELS * longest)), 1);
  return LEGEND_ROW_PIXELS * Math.ceil(names.length / perRow);
}

function draw(element) {
  const figure = JSON.parse(element.nextElementSibling.textContent);
  const legend = legendHeight(figure, element.clientWidth);
  const height = figure.height + legend + 40;
  element.style.height = `${height}px`;
  const layout = {
    ...figure.layout,
    margin: { l: 10, r: 10, t: 44, b: legend + 50 },
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", tracegroupgap: 0 },
    showlegend: true,
    font: { family: "system-ui, sans-serif", size: 12 },
    // On a touch screen a drag scrolls the page, until a tool is chosen above the chart.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  const tools = [["zoom2d", "pan2d", "resetScale2d"]];
  Plotly.newPlot(element, figure.data, layout, {
    responsive: true,
    displaylogo: false,
    modeBarButtons: tools,
  });
}

const observer = new IntersectionObserver(
  (entries) => {
    for (const entry of entries.filter((each) => each.isIntersecting)) {
      observer.unobserve(entry.target);
      draw(entry.target);
    }
  },
  { rootMargin: "4000px" },
);
document.querySelectorAll(".chart").forEach((element) => observer.observe(element));

// Each `data-chart` holds a Chart of console/charts.py.
const plots = new Map();
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const figure = (value) => (value == null ? "" : Number(value.toPrecision(3)).toLocaleString());

const STYLES = {
  dots: (stroke) => ({ paths: () => null, points: { show: true, size: 6, fill: stroke, width: 0 }, fill: stroke }),
  line: () => ({ width: 2, spanGaps: true, points: { size: 4 } }),
  limit: () => ({ width: 1.5, dash: [6, 4], spanGaps: true, paths: uPlot.paths.stepped({ align: 1 }), points: { show: false } }),
};

// For each size of step in seconds: the tick's text, and what is added when the year or the day changes.
const TIME_TICKS = [
  [86400, "{D} {MMM}", "\n{YYYY}", null, null, null, null, null, 1],
  [60, "{HH}:{mm}", "\n{D} {MMM}", null, "\n{D} {MMM}", null, null, null, 1],
  [1, "{HH}:{mm}:{ss}", "\n{D} {MMM}", null, "\n{D} {MMM}", null, null, null, 1],
];

function drawMarks(plot, marks) {
  const { ctx, bbox } = plot;
  const scale = devicePixelRatio;
  let taken = -Infinity;
  ctx.save();
  ctx.strokeStyle = ctx.fillStyle = colour("accent");
  ctx.font = `bold ${12 * scale}px sans-serif`;
  Object.assign(ctx, { lineWidth: scale, textAlign: "center", textBaseline: "bottom" });
  ctx.setLineDash([]);
  for (const [time, text] of marks) {
    const x = plot.valToPos(time, "x", true);
    if (x < bbox.left || x > bbox.left + bbox.width) continue;
    ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
    if (x > taken) {
      ctx.fillText(text, x, bbox.top - 2 * scale);
      taken = x + ctx.measureText(text).width + 8 * scale;
    }
  }
  ctx.restore();
}

function draw(box) {
  const chart = JSON.parse(box.dataset.chart);
  const axis = { stroke: colour("faint"), grid: { stroke: colour("rule"), width: 1 }, ticks: { show: false } };
  const series = chart.series.map(({ label, style, tone }) => ({
    label,
    class: label ? null : "unnamed",
    stroke: colour(tone),
    value: (_, value) => figure(value),
    ...STYLES[style](colour(tone)),
  }));
  const [first, last] = [chart.start, chart.end];
  const margin = Math.max((last - first) / 100, (20 - (last - first)) / 2);
  const options = {
    width: box.clientWidth,
    height: parseFloat(getComputedStyle(box).minHeight) - 30,
    padding: [20, 14, 0, 0],
    cursor: { y: false, drag: { x: false } },
    scales: { x: { range: [first - margin, last + margin] } },
    axes: [{ ...axis, values: TIME_TICKS, space: 80 }, { ...axis, size: 52 }],
    series: [{ label: "Time", value: (_, time) => (time == null ? "" : new Date(time * 1000).toLocaleString()) }, ...series],
    hooks: { draw: [(plot) => drawMarks(plot, chart.marks)] },
  };
  return new uPlot(options, [chart.times, ...chart.series.map(({ values }) => values)], box);
}

export function drawCharts({ all = false } = {}) {
  for (const [box, plot] of plots) {
    if (all || !box.isConnected) {
      plot.destroy();
      plots.delete(box);
    }
  }
  for (const box of document.querySelectorAll("[data-chart]")) {
    if (!plots.has(box)) plots.set(box, draw(box));
  }
}

addEventListener("resize", () => drawCharts({ all: true }));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawCharts({ all: true }));

// The timeline: a lane for each measure of each GPU, all on one time axis.
(() => {
  const data = JSON.parse(document.getElementById("timeline-data").textContent);
  const chart = document.getElementById("timeline-chart");
  const choice = document.getElementById("timeline-measure");
  const MARGIN = { l: 58, r: 14, t: 26, b: 10, pad: 3 };
  const TITLE_HEIGHT = 30;
  const PHASE_HEIGHT = data.phases.length ? 14 : 0;
  const crowded = data.tracks.length > 4;

  const [unit, unitSeconds] = data.seconds > 7200 ? ["h", 3600] : data.seconds > 600 ? ["min", 60] : ["s", 1];
  const toAxis = (seconds) => seconds / unitSeconds;
  const x = data.times.map(toAxis);
  const wholeRun = [0, toAxis(data.seconds)];
  let range = wholeRun;

  // Plotly reads tags, entities and %{...} in its labels.
  const literal = (text) => text.replace(/[&<>%$]/g, (letter) => `&#${letter.charCodeAt(0)};`);
  const themed = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();
  const peak = (measure) => Math.max(0, ...data.tracks.map((track) => Math.max(...(track[measure] ?? []))));
  const curve = (y, line, more) => ({ x, y, mode: "lines", line: { shape: "hvh", ...line }, ...more });

  // Pale, so that idle time is not mistaken for work. Opaque, since NVML counts a wait for peers as utilization.
  function pale(colour) {
    const channels = (hex) => hex.match(/\w\w/g).map((pair) => parseInt(pair, 16));
    const paper = channels(themed("--paper"));
    return `rgb(${channels(colour).map((value, index) => Math.round(0.55 * value + 0.45 * paper[index]))})`;
  }

  // Plotly would fill straight across a gap in the readings. The fill drops to the floor there, and the line breaks.
  const filled = (y, fillcolor) =>
    curve(y.map((value) => value ?? 0), { width: 0 }, { fill: "tozeroy", fillcolor, hoverinfo: "skip" });
  const greyArea = (y, more) => [filled(y, "#7c879655"), curve(y, { color: "#7c8796", width: 1.2 }, more)];

  // Idle causes hang from the top of the lane, where they meet the utilization that rises from its floor.
  function idleTraces(track) {
    let edge = x.map(() => 100);
    const traces = [curve(edge, { width: 0 }, { hoverinfo: "skip" })];
    for (const [cause, shares] of Object.entries(track.idle)) {
      const { colour, hatch } = data.looks[cause];
      edge = edge.map((level, bin) => level - 100 * shares[bin]);
      traces.push(curve(edge, { width: 0, color: colour }, {
        name: `idle: ${literal(cause)}`,
        customdata: shares,
        hovertemplate: "%{customdata:.0%}",
        fill: "tonexty",
        fillcolor: pale(colour),
        fillpattern: { shape: hatch, bgcolor: pale(colour), fgcolor: data.hatchInk, size: 6, solidity: 0.25 },
      }));
    }
    return traces;
  }

  function stallTrace(stalls) {
    return {
      x: stalls.map(([start, end]) => toAxis((start + end) / 2)),
      y: stalls.map(() => 100),
      text: stalls.map(([start, end, cause]) => `${(end - start).toFixed(2)} s, ${literal(cause)}`),
      name: "stall",
      hovertemplate: "%{text}",
      mode: "markers",
      cliponaxis: false,
      marker: { symbol: "triangle-down", size: 8, color: themed("--ink") },
    };
  }

  function utilizationLane(track) {
    const hasCauses = Object.keys(track.idle).length > 0;
    if (!track.utilization && !hasCauses) return null;
    const hovertemplate = "%{y:.0f}%";
    const dotted = { color: themed("--ink"), width: 1, dash: "1px,2px" };
    const traces = [
      track.utilization && filled(track.utilization, data.busyColour),
      hasCauses && idleTraces(track),
      track.low && curve(track.low, dotted, { name: "lowest reading", hovertemplate, opacity: 0.6 }),
      track.utilization && curve(track.utilization, { color: data.busyColour, width: 2 }, { name: "utilization", hovertemplate }),
      track.stalls.length && stallTrace(track.stalls),
    ].filter(Boolean).flat();
    const measures = [track.utilization && "utilization", hasCauses && "idle causes"].filter(Boolean);
    const caption = `${measures.join(" and ")} (${literal(track.status)})`;
    return { caption, height: crowded ? 56 : 96, top: 100, topLabel: "100%", traces };
  }

  // Lanes of one measure share a scale, so that GPUs compare by eye.
  const [memoryPeak, callsPeak] = [peak("memory"), peak("calls")];

  function memoryLane(track) {
    if (!track.memory) return null;
    const figures = (value) => Number(value.toPrecision(3));
    return {
      caption: data.virtual ? "memory, a lower bound" : "memory",
      height: crowded ? 28 : 48,
      top: memoryPeak || 1,
      topLabel: memoryPeak >= 1024 ? `${figures(memoryPeak / 1024)} GiB` : `${figures(memoryPeak || 1)} MiB`,
      traces: greyArea(track.memory, { name: "memory", hovertemplate: "%{y:,.1f} MiB" }),
    };
  }

  function callsLane(track) {
    if (!track.calls) return null;
    return {
      caption: track.calls.some(Boolean) ? "module calls observed" : "no module calls observed",
      height: crowded ? 22 : 36,
      top: callsPeak || 1,
      topLabel: (callsPeak || 1).toLocaleString("en"),
      traces: greyArea(track.calls, { name: "module calls", hovertemplate: "%{y:,}" }),
    };
  }

  function phaseShapes() {
    return data.phases.map(([start, end]) => ({
      type: "rect", layer: "below", xref: "x", yref: "paper", x0: toAxis(start), x1: toAxis(end), y0: 0, y1: 1,
      fillcolor: "rgba(128,136,148,.14)", line: { width: 0 },
    }));
  }

  // Only the longest phase of each kind is named: a run may evaluate hundreds of times.
  function phaseLabels() {
    const byLength = [...data.phases].sort((a, b) => a[1] - a[0] - (b[1] - b[0]));
    const longest = new Map(byLength.map((phase) => [phase[2], phase]));
    return [...longest.values()].map(([start, end, name]) => {
      const xanchor = start < data.seconds * 0.1 ? "left" : end > data.seconds * 0.9 ? "right" : "center";
      const at = { left: start, right: end, center: (start + end) / 2 }[xanchor];
      return { text: literal(name), x: toAxis(at), xref: "x", xanchor, y: 1, yref: "paper", yanchor: "top", showarrow: false };
    });
  }

  function layOut() {
    const makers = { utilization: utilizationLane, memory: memoryLane, "module calls": callsLane };
    const lanes = (choice.value ? [choice.value] : data.measures).flatMap((measure) =>
      data.tracks.flatMap((track) => {
        const lane = makers[measure](track);
        return lane ? [{ ...lane, title: track.title }] : [];
      }),
    );
    const height = lanes.reduce((sum, lane) => sum + TITLE_HEIGHT + lane.height, PHASE_HEIGHT);
    const layout = {
      height: height + MARGIN.t + MARGIN.b,
      margin: MARGIN,
      showlegend: false,
      hovermode: "x unified",
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must be able to scroll the page
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: themed("--faint-ink") },
      hoverlabel: { bgcolor: themed("--paper"), bordercolor: themed("--line"), font: { color: themed("--ink") }, namelength: -1 },
      xaxis: {
        range: [...range], anchor: "free", side: "top", position: 1, ticksuffix: ` ${unit}`, hoverformat: ".2f", ticks: "outside",
        tickcolor: themed("--line"), gridcolor: themed("--wash"), zeroline: false,
        spikethickness: 1, spikedash: "solid", spikecolor: themed("--faint-ink"),
      },
      shapes: phaseShapes(),
      annotations: phaseLabels(),
    };
    const traces = [];
    let used = PHASE_HEIGHT;
    lanes.forEach((lane, index) => {
      const number = index ? index + 1 : "";
      const top = 1 - (used + TITLE_HEIGHT) / height;
      used += TITLE_HEIGHT + lane.height;
      layout[`yaxis${number}`] = {
        domain: [1 - used / height, top], range: [lane.top * -0.03, lane.top * 1.03], fixedrange: true,
        tickvals: [0, lane.top], ticktext: ["0", lane.topLabel], gridcolor: themed("--line"), zerolinecolor: themed("--line"),
      };
      layout.annotations.push({
        text: `<b>${literal(lane.title)}</b>  ${lane.caption}`, font: { size: 12, color: themed("--ink") }, showarrow: false,
        xref: "paper", x: 0, xanchor: "left", yref: "paper", y: top, yanchor: "bottom", yshift: 3,
      });
      traces.push(...lane.traces.map((trace) => ({ ...trace, yaxis: `y${number}` })));
    });
    return { data: traces, layout, config: { displayModeBar: false, responsive: true, doubleClick: false, showTips: false } };
  }

  // The chart takes its height before plotly is ready, so that links to the sections below land in the right place.
  async function draw() {
    const figure = layOut();
    chart.style.height = `${figure.layout.height}px`;
    await plotlyReady;
    await Plotly.react(chart, figure);
  }

  async function unpackPlotly() {
    const text = atob(document.getElementById("packed-plotly").textContent);
    const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
    const source = new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
    document.head.append(Object.assign(document.createElement("script"), { text: await source.text() }));
  }

  const plotlyReady = unpackPlotly();
  const drawn = draw().then(() => chart.on("plotly_relayout", () => (range = chart.layout.xaxis.range)));
  const zoomTo = (newRange) => drawn.then(() => Plotly.relayout(chart, { "xaxis.range": [...newRange] }));

  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  choice.addEventListener("change", draw);
  document.getElementById("timeline-reset").addEventListener("click", () => zoomTo(wholeRun));
  for (const link of document.querySelectorAll("[data-span]")) {
    link.addEventListener("click", () => {
      const [start, end] = JSON.parse(link.dataset.span);
      const room = Math.max((end - start) * 0.05, (2 * data.seconds) / x.length);
      zoomTo([Math.max(0, start - room), Math.min(data.seconds, end + room)].map(toAxis));
    });
  }
})();

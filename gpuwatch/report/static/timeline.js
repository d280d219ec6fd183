// The timeline: a lane for each measure of each GPU, all on one time axis.
(() => {
  const data = JSON.parse(document.getElementById("timeline-data").textContent);
  const chart = document.getElementById("timeline-chart");
  const MARGIN = { l: 52, r: 8, t: 18, b: 40 };
  const TITLE_HEIGHT = 30;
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
  const area = (y, colour, more) => ({
    x, y, mode: "lines", fill: "tozeroy", fillcolor: `${colour}55`, line: { color: colour, width: 1.2, shape: "hvh" }, ...more,
  });

  // Idle causes hang from the top of the lane, where they meet the utilization that rises from its floor.
  function idleTraces(track) {
    let edge = x.map(() => 100);
    const traces = [{ x, y: edge, mode: "lines", line: { width: 0, shape: "hvh" }, hoverinfo: "skip" }];
    for (const [cause, shares] of Object.entries(track.idle)) {
      const { colour, hatch } = data.looks[cause];
      edge = edge.map((level, bin) => level - 100 * shares[bin]);
      traces.push(area(edge, colour, {
        name: literal(cause),
        customdata: shares,
        hovertemplate: "%{customdata:.0%}",
        line: { width: 0, color: colour, shape: "hvh" },
        fill: "tonexty",
        fillcolor: colour,
        fillpattern: { shape: hatch, bgcolor: colour, fgcolor: data.hatchInk, size: 6, solidity: 0.25 },
      }));
    }
    return traces;
  }

  function stallTrace(stalls) {
    return {
      x: stalls.map(([start, end]) => toAxis((start + end) / 2)),
      y: stalls.map(() => 106),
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
    const traces = hasCauses ? idleTraces(track) : [];
    if (track.utilization) {
      const more = { name: "utilization", hovertemplate: "%{y:.0f}%", fillcolor: `${data.busyColour}b0` };
      traces.push(area(track.utilization, data.busyColour, more));
    }
    if (track.low) {
      const line = { color: themed("--ink"), width: 1, dash: "1px,2px", shape: "hvh" };
      traces.push({ x, y: track.low, name: "lowest reading", hovertemplate: "%{y:.0f}%", mode: "lines", line, opacity: 0.6 });
    }
    if (track.stalls.length) traces.push(stallTrace(track.stalls));
    const measures = [track.utilization && "utilization", hasCauses && "idle causes"].filter(Boolean);
    return { measure: measures.join(" and "), height: crowded ? 56 : 96, top: 100, topLabel: "100%", traces };
  }

  // Lanes of one measure share a scale, so that GPUs compare by eye.
  const [memoryPeak, callsPeak] = [peak("memory"), peak("calls")];

  function memoryLane(track) {
    if (!track.memory) return null;
    const figures = (value) => Number(value.toPrecision(3));
    return {
      measure: data.virtual ? "memory, a lower bound" : "memory",
      height: crowded ? 28 : 48,
      top: memoryPeak || 1,
      topLabel: memoryPeak >= 1024 ? `${figures(memoryPeak / 1024)} GiB` : `${figures(memoryPeak || 1)} MiB`,
      traces: [area(track.memory, "#7c8796", { name: "memory", hovertemplate: "%{y:,.1f} MiB" })],
    };
  }

  function callsLane(track) {
    if (!track.calls) return null;
    return {
      measure: track.calls.some(Boolean) ? "module calls observed" : "no module calls observed",
      height: crowded ? 22 : 36,
      top: callsPeak || 1,
      topLabel: (callsPeak || 1).toLocaleString("en"),
      traces: [area(track.calls, "#7c8796", { name: "module calls", hovertemplate: "%{y:,}" })],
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
      return { text: literal(name), x: toAxis(at), xref: "x", xanchor, y: 1, yref: "paper", yanchor: "bottom", showarrow: false };
    });
  }

  function draw() {
    const lanes = [utilizationLane, memoryLane, callsLane].flatMap((makeLane) =>
      data.tracks.flatMap((track) => {
        const lane = makeLane(track);
        return lane ? [{ ...lane, title: track.title }] : [];
      }),
    );
    const height = lanes.reduce((sum, lane) => sum + TITLE_HEIGHT + lane.height, 0);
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
        range: [...range], anchor: "free", position: 0, ticksuffix: ` ${unit}`, hoverformat: ".2f", ticks: "outside",
        tickcolor: themed("--line"), gridcolor: themed("--wash"), zeroline: false,
        spikethickness: 1, spikedash: "solid", spikecolor: themed("--faint-ink"),
      },
      shapes: phaseShapes(),
      annotations: phaseLabels(),
    };
    const traces = [];
    let used = 0;
    lanes.forEach((lane, index) => {
      const number = index ? index + 1 : "";
      const top = 1 - (used + TITLE_HEIGHT) / height;
      used += TITLE_HEIGHT + lane.height;
      layout[`yaxis${number}`] = {
        domain: [1 - used / height, top], range: [0, lane.top * 1.04], fixedrange: true,
        tickvals: [0, lane.top], ticktext: ["0", lane.topLabel], gridcolor: themed("--line"), zerolinecolor: themed("--line"),
      };
      layout.annotations.push({
        text: `<b>${literal(lane.title)}</b>  ${lane.measure}`, font: { size: 12, color: themed("--ink") }, showarrow: false,
        xref: "paper", x: 0, xanchor: "left", yref: "paper", y: top, yanchor: "bottom", yshift: 3,
      });
      traces.push(...lane.traces.map((trace) => ({ ...trace, yaxis: `y${number}` })));
    });
    return Plotly.react(chart, traces, layout, { displayModeBar: false, responsive: true, doubleClick: false, showTips: false });
  }

  function zoomTo(newRange) {
    Plotly.relayout(chart, { "xaxis.range": [...newRange] });
  }

  draw().then(() => chart.on("plotly_relayout", () => (range = chart.layout.xaxis.range)));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  document.getElementById("timeline-reset").addEventListener("click", () => zoomTo(wholeRun));
  for (const link of document.querySelectorAll("[data-span]")) {
    link.addEventListener("click", () => {
      const [start, end] = JSON.parse(link.dataset.span);
      const room = Math.max((end - start) * 0.05, (2 * data.seconds) / x.length);
      zoomTo([Math.max(0, start - room), Math.min(data.seconds, end + room)].map(toAxis));
    });
  }
})();

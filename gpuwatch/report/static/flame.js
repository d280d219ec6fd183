// Flame graphs. Plain buttons, since plotly's icicle shrinks long labels until they cannot be read.
(() => {
  const NARROWEST = 0.002; // of the view
  const ROUNDING = 1e-5;

  function drawFlame(flame) {
    const data = JSON.parse(flame.querySelector("script").textContent);
    const frames = data.frames.map(([depth, start, width, label, time, cause, user]) => (
      { depth, start, width, end: start + width, label, time, cause, user }
    ));
    const canvas = flame.querySelector(".frames");
    const detail = flame.querySelector(".frame-detail");
    const holds = (outer, inner) =>
      outer.depth <= inner.depth && outer.start <= inner.start + ROUNDING && outer.end >= inner.end - ROUNDING;
    const describe = (frame) => `${frame.label} · ${frame.time}, ${(frame.width * 100).toFixed(1)}% · ${frame.cause}`;

    function box(frame, focus) {
      const button = document.createElement("button");
      const left = Math.max(0, (frame.start - focus.start) / focus.width);
      const width = Math.min(1, frame.width / focus.width);
      Object.assign(button, { type: "button", textContent: frame.label, title: describe(frame) });
      Object.assign(button.style, { left: `${left * 100}%`, width: `${width * 100}%` });
      button.style.setProperty("--depth", frame.depth);
      button.style.setProperty("--look", data.backgrounds[frame.cause]);
      button.classList.toggle("user", frame.user);
      button.onclick = () => zoom(frame).focus({ preventScroll: true });
      button.onmouseenter = button.onfocus = () => (detail.textContent = describe(frame));
      return button;
    }

    // Returns the box of the frame in focus.
    function zoom(focus) {
      const shown = frames.filter(
        (frame) => holds(frame, focus) || (holds(focus, frame) && frame.width >= focus.width * NARROWEST),
      );
      canvas.replaceChildren(...shown.map((frame) => box(frame, focus)));
      canvas.style.setProperty("--rows", Math.max(...shown.map((frame) => frame.depth)) + 1);
      detail.textContent = describe(focus);
      return canvas.children[shown.indexOf(focus)];
    }

    zoom(frames[0]);
  }

  function drawVisible() {
    for (const flame of document.querySelectorAll(".flame")) {
      if (!flame.closest("[hidden]")) drawFlame(flame);
    }
  }

  const choice = document.getElementById("flame-gpu");
  choice?.addEventListener("change", () => {
    document.querySelectorAll(".idle-stacks").forEach((stacks, index) => {
      stacks.hidden = index !== choice.selectedIndex;
    });
    drawVisible();
  });
  drawVisible();
})();

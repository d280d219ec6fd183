// Folding, search, and the links from findings to their rows of the module map.
(() => {
  const table = document.querySelector(".module-map");
  if (!table) return;
  const search = document.getElementById("module-search");
  const count = document.getElementById("module-count");

  const lineage = [];
  const rows = [...table.tBodies[0].rows].map((element) => {
    const depth = Number(element.dataset.depth);
    const path = JSON.parse(element.dataset.path);
    const toggle = element.querySelector("button");
    const row = {
      element,
      path,
      toggle,
      parent: lineage[depth - 1],
      open: toggle?.getAttribute("aria-expanded") === "true",
      text: [path, ...[...element.cells].map((cell) => cell.textContent)].join(" ").toLowerCase(),
      filteredOut: false,
    };
    lineage[depth] = row;
    return row;
  });
  let openBeforeFilter = null;

  function refresh() {
    for (const row of rows) {
      const folded = row.parent && (row.parent.element.hidden || !row.parent.open);
      row.element.hidden = Boolean(row.filteredOut || folded);
      row.toggle?.setAttribute("aria-expanded", row.open);
    }
  }

  // Shows the matching rows and the way down to them.
  function filter(matches) {
    openBeforeFilter ??= rows.map((row) => row.open);
    for (const row of rows) {
      row.filteredOut = !matches(row);
      row.open = false;
      row.element.classList.toggle("match", !row.filteredOut);
    }
    const found = rows.filter((row) => !row.filteredOut);
    for (const row of found) {
      for (let above = row.parent; above; above = above.parent) Object.assign(above, { open: true, filteredOut: false });
    }
    count.textContent = `${found.length} of ${rows.length} rows match`;
    refresh();
  }

  function clearFilter() {
    rows.forEach((row, index) => {
      row.filteredOut = false;
      row.open = openBeforeFilter?.[index] ?? row.open;
      row.element.classList.remove("match");
    });
    openBeforeFilter = null;
    search.value = count.textContent = "";
    refresh();
  }

  function setAllOpen(open) {
    clearFilter();
    for (const row of rows) row.open = open;
    refresh();
  }

  for (const row of rows) {
    row.toggle?.addEventListener("click", () => {
      row.open = !row.open;
      for (const child of rows) if (child.parent === row) child.filteredOut = false;
      refresh();
    });
  }
  search.addEventListener("input", () => {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    if (words.length) filter((row) => words.every((word) => row.text.includes(word)));
    else clearFilter();
  });
  document.getElementById("modules-expand").addEventListener("click", () => setAllOpen(true));
  document.getElementById("modules-collapse").addEventListener("click", () => setAllOpen(false));
  for (const link of document.querySelectorAll("[data-modules]")) {
    link.addEventListener("click", () => {
      const paths = new Set(JSON.parse(link.dataset.modules));
      search.value = "";
      filter((row) => paths.has(row.path));
    });
  }
})();

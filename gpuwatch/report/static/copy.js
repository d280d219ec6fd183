// The buttons that copy a diff.
for (const button of document.querySelectorAll("[data-copy]")) {
  const label = button.textContent;
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(JSON.parse(button.dataset.copy));
      button.textContent = "Copied";
    } catch {
      // Browsers deny the clipboard to a page served over plain HTTP.
      getSelection().selectAllChildren(button.closest(".gw-code").querySelector(".gw-lines"));
      button.textContent = "Selected: now copy it";
    }
    setTimeout(() => (button.textContent = label), 2000);
  });
}

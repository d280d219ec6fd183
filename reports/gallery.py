"""`make reports`: builds reports/gallery from the sample recordings and from fresh runs of the demos."""

import html
import shutil
import subprocess
import sys
from pathlib import Path

import gpuwatch

HERE = Path(__file__).parent
GALLERY = HERE / "gallery"

shutil.rmtree(GALLERY, ignore_errors=True)
shutil.copytree(HERE / "samples", GALLERY / "samples")
for folder, flags in (("broken", []), ("fixed", ["--fixed"])):
    command = [sys.executable, "-m", "gpuwatch", "demo", "all", "--out", GALLERY / folder, *flags]
    print(f"Running the {folder} demos")
    subprocess.run(command, check=True, capture_output=True)

items = []
for path in sorted(GALLERY.glob("*/*")):
    run = gpuwatch.load(path)
    link = html.escape(run.report_path.relative_to(GALLERY).as_posix())
    items.append(f'<li><a href="{link}">{Path(link).parent}</a>: {html.escape(run.diagnosis.headline)}</li>')
index = GALLERY / "index.html"
index.write_text(f'<!doctype html><meta charset="utf-8"><h1>gpuwatch reports</h1><ul>{"".join(items)}</ul>', "utf-8")
print(f"The gallery is {index}")

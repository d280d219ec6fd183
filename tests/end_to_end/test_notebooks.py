"""Notebooks, run by a real kernel."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

from gpuwatch.demos import DEMOS

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def results(notebook, folder):
    """What gpuwatch showed inline, in order."""
    NotebookClient(notebook, timeout=120, kernel_name="python3", resources={"metadata": {"path": folder}}).execute()
    shown = [
        output.get("data", {}).get("text/html", "") for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    return [html for html in shown if "gw-" in html]


def test_the_tour(tmp_path):
    shown = results(nbformat.read(NOTEBOOKS / "tour.ipynb", 4), tmp_path)
    assert len(shown) == 2
    assert all("data loading" in html and "time.sleep(0.005)" in html for html in shown)


def test_the_five_cases(tmp_path):
    *broken, fixed = results(nbformat.read(NOTEBOOKS / "five-idle-gpus.ipynb", 4), tmp_path)
    assert [name in html for name, html in zip(DEMOS, broken, strict=True)] == [True] * 5
    assert "No fault found" in fixed


def test_the_line_is_found_in_its_cell_and_the_advice_suits_a_notebook(tmp_path):
    cells = [
        "import time, torch, gpuwatch.virtual\ngpuwatch.virtual.install(2)\nnet = torch.nn.Linear(2, 2).cuda()",
        "run = gpuwatch.start()",
        "%time pass\nfor _ in range(5):\n    output = net(torch.rand(2, 2).cuda())",
        "gpuwatch.stop()",
        "location = run.findings[0].location\nassert str(location) == 'In[3]:3', location",
    ]
    (html,) = results(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), tmp_path)
    assert "output = net(" in html
    assert "nn.DataParallel(model)" in html
    assert "torchrun" not in html

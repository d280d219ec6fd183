"""The same line has another cause when its tensors are elsewhere, and a folder's name has no say."""

import pytest

from gpuwatch.analysis.timing.activities import Activity, classify
from gpuwatch.recording.facts import Frame, Operands
from support.builder import FORWARD, Builder, library, user


@pytest.mark.parametrize(
    ("code", "operands", "expected"),
    [
        ("x.nonzero()", {"device": "gpu"}, Activity.READING_VALUES),
        ("x.nonzero()", {"device": "cpu"}, Activity.OTHER_PYTHON),
        ("x.tolist()", {"device": "cpu"}, Activity.OTHER_PYTHON),
        ("float(x)", {}, Activity.OTHER_PYTHON),
        ("x[keep]", {"device": "gpu", "has_mask_index": True}, Activity.READING_VALUES),
        ("x[rows]", {"device": "gpu"}, Activity.FORWARD),
        ("x.to(kind)", {"device": "gpu"}, Activity.FORWARD),
        ("x.to(device)", {"device": "gpu", "on_both_sides": True}, Activity.COPYING),
    ],
)
def test_a_line_is_judged_by_its_tensors(code, operands, expected):
    assert classify([user(1, code)], Operands(id=0, **operands))[0] == expected


@pytest.mark.parametrize("module", ["", "torch.optim.sgd"], ids=["older recording", "by name"])
@pytest.mark.parametrize("folder", ["mlflow", "torch/utils/data", "lightning"])
def test_the_folder_above_a_library_says_nothing(folder, module):
    path = f"/home/{folder}/lib/python3.11/site-packages/torch/optim/sgd.py"
    assert (
        classify([user(1, "step()"), Frame(file=path, line=1, function="SGD.step", module=module)])[0]
        == Activity.OPTIMIZER
    )


@pytest.mark.parametrize(("device", "cause"), [("gpu", "launch-bound"), ("cpu", "host-work"), ("none", "host-work")])
def test_inside_forward_launch_bound_needs_proof(device, cause):
    inner = (*FORWARD, user(20, "self.helper(x)", "Net.forward"), library("other/code.py", "helper"))
    built = Builder().train(12, inner, 0.5)
    (ledger,) = built.add(Operands(id=built.stack(inner), device=device)).measure().ledgers.values()
    assert ledger.shares == {"busy": 0.5, cause: 0.5}

"""A comparison calls a finding fixed only if the second run could have shown it."""

import pytest

from gpuwatch.analysis.compare import compare

FILTERS = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.scale = mlp(), torch.ones(8).cuda()
    def forward(self, x):
        return self.body(x) * (1 if FIXED else self.scale)
net = nn.DataParallel({model}).cuda(); optimizer = sgd(net)
{typo}
for _ in range(10):
    learn(optimizer, {call}(torch.rand(8, {width}).cuda()))
"""


@pytest.fixture
def diagnose(lab):
    def run(*args, model="Net()", typo="", call="net", width=8):
        return lab.run(FILTERS.format(model=model, typo=typo, call=call, width=width), *args).diagnosis

    return run


def test_compare_does_not_call_a_crash_fixed_that_a_typo_came_before(diagnose):
    before = diagnose()
    comparison = compare(before, diagnose("--fixed", typo="optimiser"))
    assert (comparison.fixed, [each.id for each in comparison.unchecked]) == ([], ["unregistered-tensor"])
    assert comparison.headline.startswith("The second run crashed with NameError at train.py:")
    assert [each.id for each in compare(before, diagnose("--fixed")).fixed] == ["unregistered-tensor"]


def test_compare_does_not_call_a_finding_fixed_on_another_model(diagnose):
    before = diagnose("--fixed", call="net.module")
    comparison = compare(before, diagnose(model="mlp(64)", width=64))
    assert (comparison.fixed, comparison.headline.startswith("The runs trained different models.")) == ([], True)
    assert [each.id for each in compare(before, diagnose("--fixed")).fixed] == ["wrapper-bypassed"]


def test_compare_says_that_a_healthy_script_now_crashes(diagnose):
    headline = compare(diagnose("--fixed"), diagnose("--fixed", typo="optimiser")).headline
    assert headline.startswith("The second run crashed with NameError")
    assert "No finding changed" not in headline

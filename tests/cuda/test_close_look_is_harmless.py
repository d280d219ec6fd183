"""Each script keeps its GPU idle, waits until the close look is on, and then checks that it notices nothing."""

import textwrap

import pytest

pytestmark = pytest.mark.realtime

LOOKING = """
import gc, pickle, weakref
TO = torch.Tensor.to
def is_looking():
    return "to" in vars(torch.Tensor)
deadline = time.time() + 20
while not is_looking():
    step(0.001); time.sleep(0.02)
    assert time.time() < deadline
"""


@pytest.fixture
def looked_at(timed):
    def run(source):
        result = timed(LOOKING + textwrap.dedent(source))
        assert (result.codes, "gpuwatch:" in result.stderr) == ([0], False), result.stderr
        return result

    return run


def test_a_function_keeps_no_tensor_alive_and_loses_no_variable(looked_at):
    looked_at("""
    def train():
        for _ in range(60):
            batch, count = torch.rand(300_000), 7
            alive = weakref.ref(batch)
            batch.sort(); time.sleep(0.01)
            del batch
            time.sleep(0.005)
            assert alive() is None and count == 7
    gc.disable(); train()
    """)


@pytest.mark.parametrize("install", ["sys.settrace", "sys.setprofile"])
def test_a_debugger_or_a_profiler_keeps_working(looked_at, install):
    looked_at(f"""
    seen = []
    def observe(frame, event, argument):
        if frame.f_code.co_name == "train":
            names = frame.f_locals
            time.sleep(0.002)
            seen.append(names["batch"])
            return observe
    def train(batch):
        for _ in range(100):
            batch.sort()
        return batch
    batch = torch.rand(20_000)
    {install}(observe)
    step(0.001)
    assert train(batch) is batch and sys.get{install[7:]}() is observe and len(seen) > 100
    """)


def test_a_function_that_uses_its_locals(looked_at):
    looked_at("""
    def train(batch):
        for _ in range(80):
            names = locals()
            batch.sort(); time.sleep(0.005)
            assert names["batch"] is batch
    train(torch.rand(100_000))
    """)


def test_tensor_methods_behave_as_before(looked_at):
    looked_at("""
    import traceback
    assert torch.Tensor.to == TO and {TO: 1}[torch.Tensor.to] and torch.Tensor.to.__name__ == "to"
    assert pickle.loads(pickle.dumps(torch.Tensor.to)) == TO
    x = torch.tensor([3.0])
    assert (x.to(x.device) is x, float(x), int(x), bool(x), [0, 5][torch.tensor(1)]) == (True, 3.0, 3, True, 5)
    assert torch.zeros(1).copy_(other=x).cuda().cpu().tolist() == [3.0]
    try:
        torch.ones(2).item()
    except RuntimeError as error:
        assert len(traceback.extract_tb(error.__traceback__)) == 1
    assert is_looking()
    """)


def test_a_subclass_is_handed_torchs_own_method(looked_at):
    looked_at("""
    handed = []
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            handed.append(function)
            return super().__torch_function__(function, types, args, kwargs or {})
    torch.ones(1).as_subclass(Logged).to("cpu")
    assert handed[-1] is TO
    """)


def test_the_fast_path_of_a_transformer_stays_on(looked_at):
    looked_at("""
    calls, fast = [], torch._native_multi_head_attention
    torch._native_multi_head_attention = lambda *args: calls.append(1) or fast(*args)
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.rand(2, 3, 8)
    with torch.no_grad():
        layer(x, x, x)
    assert calls == [1] and is_looking()
    """)


def test_a_full_graph_compiles_once(looked_at):
    looked_at("""
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph
    compiled = torch.compile(lambda x: x.to(torch.float64).cuda() + 1, fullgraph=True, backend=backend)
    for _ in range(40):
        compiled(torch.ones(2)); time.sleep(0.02)
    assert len(graphs) == 1 and not is_looking()
    """)


def test_all_comes_off_once_the_gpu_is_busy_and_at_the_end(looked_at):
    looked_at("""
    while sys.getswitchinterval() == 0.005:
        step(0.001); time.sleep(0.02)
        assert time.time() < deadline
    while is_looking() or sys.getswitchinterval() != 0.005:
        step(0.05)
        assert time.time() < deadline + 30
    while not is_looking():
        time.sleep(0.02)
    sys.modules["gpuwatch.capture.session"].current.recorder.abandon()
    assert (is_looking(), sys.getswitchinterval()) == (False, 0.005)
    """)

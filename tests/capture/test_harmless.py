"""Watching changes nothing. Each test runs a script with gpuwatch and without, and compares."""

import re
import textwrap

import pytest

WATCH = """
import contextlib, gpuwatch
watch = (lambda: gpuwatch.watch()) if "--watch" in sys.argv else contextlib.nullcontext
"""


def without_stamps(stderr):
    return re.sub(r"W\d{4} [\d:.]+ \d+ |.*slower on Python 3\.13\.0.*\n.*\n", "", stderr)


@pytest.fixture
def same(lab):
    """Asserts that the output is the same, and returns the watched run."""

    def compare(source, gpus=0, **options):
        bare, watched = (lab.run(source, gpus=gpus, watched=each, **options) for each in (False, True))
        assert not any(bare.codes), bare.stderr
        assert bare.stdout.strip()
        assert (watched.stdout, without_stamps(watched.stderr)) == (bare.stdout, without_stamps(bare.stderr))
        assert watched.codes == bare.codes
        return watched

    return compare


@pytest.fixture
def watching(lab):
    """Runs a script that uses watch() itself. Its assertions are the test's."""

    def run(source, gpus=0, **options):
        result = lab.run(WATCH + textwrap.dedent(source), "--watch", gpus=gpus, watched=False, **options)
        assert result.codes == [0], result.stderr
        return result

    return run


@pytest.mark.parametrize("gpus", [0, 2])
def test_losses_and_random_state_are_bit_identical(same, gpus):
    source = """
    import random, warnings, numpy
    warnings.simplefilter("error")
    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    net = nn.DataParallel(nn.Sequential(mlp(), nn.Dropout(), nn.BatchNorm1d(8))).to(device)
    optimizer = torch.optim.Adam(net.parameters())
    for epoch in range(3):
        for rows in DataLoader(torch.rand(64, 8), 8, shuffle=True):
            output = net(rows.to(device))
            learn(optimizer, output)
            print(output.sum().item().hex())
        time.sleep(0.4)
    print(random.random(), numpy.random.rand(), torch.rand(1).item())
    """
    assert same(source, gpus).diagnosis.module_map.rows


COMPILE = """
import warnings
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
    def forward(self, x):
        return self.body(x).sin()
class Breaks(Net):
    def forward(self, x):
        x = self.body(x)
        torch._dynamo.graph_break()
        return self.body(x)
torch.manual_seed(0)
counter, net, x = CompileCounter(), Net(), torch.rand(4, 8)
optimizer = sgd(net)
compile = lambda thing, fullgraph=True: torch.compile(thing, backend=counter, fullgraph=fullgraph)
net(x)
"""
WAYS_TO_COMPILE = {
    "module": "run = compile(net)",
    "function": "run = compile(lambda x: net(x) + 1)",
    "in-place": "net.compile(backend=counter, fullgraph=True); run = net",
    "part": "net.body = compile(net.body); run = net",
    "breaks": "run = compile(Breaks(), False)",
    "optimizer": "run = net; optimizer.step = compile(optimizer.step, False)",
    "whole-step": "run = compile(lambda x: (learn(optimizer, net(x)), gpuwatch.step(), net(x))[2], False)",
    "loader": "run = compile(lambda x: sum(net(rows) for rows in DataLoader(x, 2)), False)",
}
RUN_COMPILED = """
for number in range(6):
    output = run(x)
    learn(optimizer, output)
    net(x)
print(output.sum().item().hex(), counter.frame_count, counter.op_count)
"""


@pytest.mark.parametrize("way", WAYS_TO_COMPILE)
def test_the_same_compiles_and_graph_breaks(same, way):
    breaks = "print(sum(counters['graph_break'].values()))"
    run = same("import gpuwatch" + COMPILE + WAYS_TO_COMPILE[way] + RUN_COMPILED + breaks)
    assert "inferred" in run.diagnosis.module_map.note


@pytest.mark.parametrize("way", ["module", "function", "in-place", "part", "optimizer"])
@pytest.mark.parametrize("warm", [False, True])
def test_no_recompile_when_a_watch_begins_or_ends(lab, way, warm):
    inside = f"with watch():\n{textwrap.indent(RUN_COMPILED, '    ')}"
    source = WATCH + COMPILE + WAYS_TO_COMPILE[way] + "\n" + RUN_COMPILED * warm + inside + RUN_COMPILED
    bare, watched = (lab.run(source, *flags, gpus=0, watched=False) for flags in ([], ["--watch"]))
    assert (watched.codes, watched.stdout) == ([0], bare.stdout)
    assert watched.stderr.count("Warning") == bare.stderr.count("Warning")
    assert "incomplete" not in watched.stderr


def test_scripting_tracing_exporting_copying_and_pickling(same):
    source = """
    import copy, io, pickle, warnings
    import cloudpickle
    from torch.utils.checkpoint import checkpoint
    torch.manual_seed(0)
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.lazy = mlp(), nn.LazyLinear(8)
        def forward(self, x):
            return self.lazy(self.body(x))
    net, x = Net(), torch.rand(4, 8)
    attributes = set(vars(net))
    net(x)
    assert set(vars(net)) == attributes
    assert b"gpuwatch" not in pickle.dumps(net.body) + cloudpickle.dumps(net).replace(os.getcwd().encode(), b"")
    for other in (
        copy.deepcopy(net),
        cloudpickle.loads(cloudpickle.dumps(net)),
        *((torch.jit.script(net.body), torch.jit.trace(net, x)) if hasattr(torch.jit, "script") else ()),
        torch.fx.symbolic_trace(net),
        lambda x: torch.func.vmap(net)(x),
        lambda x: torch.func.functional_call(net, dict(net.named_parameters()), x),
        lambda x: checkpoint(net, x.requires_grad_(), use_reentrant=True),
        lambda x: checkpoint(net, x, use_reentrant=False),
        torch.export.export(net, (x,), strict=False).module(),
        torch.export.export(net, (x,), strict=True).module(),
    ):
        output = other(x.clone()).sum()
        output.backward()
        print(output.item().hex())
    """
    same(source)


def test_the_transformers_fast_path_and_a_concurrent_profiler(same):
    source = """
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.profiler.profile() as profile, torch.no_grad():
        layer(torch.rand(2, 4, 8))
    names = [event.name for event in profile.events()]
    assert "aten::_transformer_encoder_layer_fwd" in names
    print(names)
    """

    same(source, env={"KINETO_LOG_LEVEL": "9"})


def test_forked_workers_and_a_late_choice_of_start_method(same):
    source = """
    import multiprocessing
    multiprocessing.set_start_method(None, force=True)
    def report(rows):
        return torch.stack(rows).sum().item(), len(nn.modules.module._global_forward_pre_hooks)
    list(DataLoader(torch.ones(4)))
    multiprocessing.set_start_method("fork")
    print(list(DataLoader(torch.arange(8.0), 2, num_workers=2, collate_fn=report)))
    """
    run = same(source)
    assert len(list(run.path.rglob("*.gpuwatch"))) == 1


def test_nothing_is_kept_alive(same):
    source = """
    import gc, weakref
    gc.disable()
    def train():
        net, x = nn.DataParallel(mlp()).cuda(), torch.rand(8, 8).cuda()
        optimizer, loader = sgd(net), DataLoader(x)
        for _ in loader:
            output = net(x)
            learn(optimizer, output)
            time.sleep(0.03)
        return list(map(weakref.ref, (net, *net.module, *net.parameters(), x, output, optimizer, loader)))
    train()  # the first optimizer imports Dynamo, which leaves cycles of its own
    references = train()
    time.sleep(0.05)
    print([reference() is None for reference in references])
    """
    assert "False" not in same(source, gpus=2).stdout


def test_what_a_signal_handler_raises_reaches_the_script(same):
    source = """
    import signal
    def give_up(*_):
        raise TimeoutError
    signal.signal(signal.SIGALRM, give_up)
    net, x, caught = nn.Sequential(*(nn.Identity() for _ in range(5))), torch.rand(1), 0
    for _ in range(100):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.0003)
            for _ in range(100_000):
                net(x)
        except TimeoutError:
            caught += 1
    print(caught)
    """
    same(source)


def test_nothing_stays_patched_or_running(watching):
    source = """
    import gc, threading, subprocess, multiprocessing.process, torch.distributed as dist
    from torch.optim import optimizer as optimizers
    from torch.utils.data import dataloader
    class Net(nn.Sequential):
        pass
    def state():
        owners = [nn.Module, Net, nn.DataParallel, nn.parallel.DistributedDataParallel, DataLoader, os, torch._C,
                  dataloader._BaseDataLoaderIter, sys.modules["torch.nn.parallel.data_parallel"], dist.ProcessGroup,
                  dist.distributed_c10d, torch.cuda.CUDAGraph, torch._utils.ExceptionWrapper, subprocess.Popen,
                  type(torch._dynamo.callback_handler), torch._dynamo.OptimizedModule, torch.autograd]
        tables = [table for owner in (nn.modules.module, optimizers) for name, table in vars(owner).items()
                  if name.startswith("_global_") and isinstance(table, dict)]
        return ([dict(vars(owner)) for owner in owners], [dict(table) for table in tables], list(gc.callbacks),
                list(sys.meta_path), dict(os.environ), set(sys._current_frames()), sys.excepthook, gc.isenabled())
    def train():
        net = nn.DataParallel(Net(mlp())).cuda()
        for rows in DataLoader(torch.rand(8, 8), 4):
            learn(sgd(net), net(rows.cuda()) + net.module(rows.cuda()))
    train()
    with watch():  # so that gpuwatch's own imports are done
        pass
    time.sleep(0.05)
    before = state()
    for _ in range(2):
        with watch() as run:
            train()
            os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
            del os.environ["CUDA_VISIBLE_DEVICES"]
            assert state() != before
        time.sleep(0.05)
        assert state() == before
        assert run.diagnosis.module_map.rows
    """
    watching(source, gpus=2)


def test_models_and_wrappers_built_before_the_watch_are_seen(watching):
    source = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()
        def encode(self, x):
            return self.body(x)
    net = nn.DataParallel(Net()).cuda(); optimizer = sgd(net)
    with watch() as run:
        for _ in range(5):
            learn(optimizer, net.module.encode(torch.rand(8, 8).cuda()))
    (finding,) = run.findings
    assert finding.id == "wrapper-bypassed" and "built at train.py" in finding.evidence[0]
    assert run.report_path.is_file() and run.report_path.parent.name.startswith("train-")
    calls = run.tables["module_calls"].set_index("module")
    assert (calls.loc["module.body.0", "calls"], calls.loc["module.body.0", "device"]) == (5, "cuda:0")
    assert gpuwatch.load(run.path).findings == run.findings
    """
    run = watching(source, gpus=2)
    assert run.stdout == ""
    assert "DataParallel was bypassed" in run.stderr


def test_nested_and_repeated_use(watching):
    source = """
    @gpuwatch.watch()
    def train():
        mlp()(torch.rand(8))
        return 7
    assert (train(), train()) == (7, 7)
    with watch() as outer:
        with watch() as inner:
            train()
        assert inner.path == outer.path and inner.diagnosis.outcome == "running"
    assert len(os.listdir("reports")) == 3 and outer.diagnosis.outcome == "finished"
    started = gpuwatch.start()
    for misuse in (gpuwatch.start, lambda: (gpuwatch.stop(), gpuwatch.stop())):
        try:
            misuse()
        except gpuwatch.GpuwatchError as error:
            print(error)
    """
    run = watching(source)
    assert run.stderr.count("already recording") == 1
    assert run.stderr.count("the report is") == 4
    assert ["already called" in run.stdout, "without gpuwatch.start()" in run.stdout] == [True, True]


def test_an_exception_leaves_the_block_as_it_was_and_gets_its_report(watching):
    source = """
    import traceback
    try:
        with watch() as run:
            for rows in DataLoader([0], collate_fn=lambda rows: 1 / 0):
                pass
    except ZeroDivisionError as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    assert sys.version_info < (3, 11) or not [file for file in files if os.path.dirname(gpuwatch.__file__) in file]
    assert run.diagnosis.crash.kind == "ZeroDivisionError"
    """
    watching(source)


STEPS = """
net = mlp().cuda(); optimizer = sgd(net)
for number in range(30):
    if number == 5:
        {}
    learn(optimizer, net(torch.rand(8, 8).cuda()))
    time.sleep(0.05)
print("trained")
"""


def test_a_deleted_run_folder_is_put_back(lab):
    run = lab.run(STEPS.format("import shutil; shutil.rmtree(os.environ['GPUWATCH_RUN'])"), gpus=1)
    assert (run.codes, run.stdout, run.stderr.count("\n")) == ([0], "trained\n", 1)
    assert run.diagnosis.devices[0].module_calls == 120


def test_memory_stays_flat_when_things_are_rebuilt_at_every_step(lab):
    source = """
    import gc, tracemalloc
    from gpuwatch.capture.modules import hook_schedule as hooks
    from gpuwatch.capture import session
    hooks._WINDOW_CALLS = range(10**9, 10**9 + 1)  # observes every call, which is the worst case
    net, x = mlp(), torch.rand(2, 8)
    def train(steps):
        for _ in range(steps):
            for rows in DataLoader(x, 2):
                learn(sgd(net), nn.Softmax(1)(nn.DataParallel(net)(rows) + net[:2](rows)))
        session.current.recorder.flush()
        gc.collect()
        return tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/gpuwatch/capture/*")])
    tracemalloc.start()
    before, after = train(600), train(1200)
    print(sum(change.size_diff for change in after.compare_to(before, "filename")))
    """
    run = lab.run(source, gpus=0)
    assert int(run.stdout) < 150_000, run.stderr


def test_the_verdict_leaves_the_random_state_and_needs_only_write_and_flush(watching):
    source = """
    import random
    class Tee:
        write, flush = sys.stderr.write, sys.stderr.flush
    sys.stderr = Tee()
    random.seed(0)
    with watch() as run:
        mlp()(torch.rand(8))
    run.tables, run._repr_html_()
    assert random.random() == random.Random(0).random() and os.path.exists(run.path / "report.html")
    """
    assert "the report is" in watching(source).stderr


def test_joining_every_thread_and_blocking_a_signal(same):
    source = """
    import signal, threading
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()
    time.sleep(0.05)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.kill(os.getpid(), signal.SIGUSR1)
    time.sleep(0.1)
    print(signal.sigwait([signal.SIGUSR1]))
    """
    same(source)


def test_a_deeply_recursive_model_and_a_warnings_line(same):
    source = """
    class Deep(nn.Module):
        def forward(self, x, depth):
            return self(x, depth - 1) if depth else x
    print(Deep()(torch.ones(1), 200))
    mlp().to(torch.complex64)
    """
    same(source)


def test_what_watch_cannot_wrap_is_refused(watching):
    source = """
    async def later():
        pass
    for thing in (mlp(), later):
        try:
            gpuwatch.watch(thing)
        except gpuwatch.GpuwatchError as error:
            print(error)
    """
    run = watching(source)
    assert ["needs no model" in run.stdout, "async function" in run.stdout] == [True, True]

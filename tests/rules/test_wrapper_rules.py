"""Faults around DataParallel in other shapes than the cases', each beside a healthy look-alike."""

import pytest

GENERATOR = """
class Base(nn.Module):
    def features(self, x):
        return self.body(x)
class Net(Base):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(), nn.Linear(8, 8)
    def score(self, x):
        return self.head(self.features(x))
    def forward(self, x):
        return self.score(x)
"""
LOOP = """
optimizer = sgd(net)
for _ in range(10):
    x = torch.rand(8, 8).cuda()
    learn(optimizer, net(x) if FIXED else {})
"""


@pytest.mark.parametrize(
    ("setup", "call", "says"),
    [
        ("raw = Net().cuda(); net = nn.DataParallel(raw)", "raw(x)", ["`net(...)`"]),
        ("net = nn.DataParallel(Net()).cuda(); score = net.module.score", "score(x)", ["`score()`", "Net.forward"]),
        ("net = nn.DataParallel(Net()).cuda()", "net.module.features(x)", ["`features()`"]),
        ("net = nn.DataParallel(Net()).cuda()", "net.module.forward(x)", ["never called"]),
        ("net = nn.DataParallel(Net()).cuda()", "net.module.body(net(x))", ["called 10 times"]),
        (
            "class Through(nn.DataParallel):\n"
            "    def __getattr__(self, name):\n"
            "        try:\n"
            "            return super().__getattr__(name)\n"
            "        except AttributeError:\n"
            "            return getattr(self.module, name)\n"
            "net = Through(Net()).cuda()",
            "net.score(x)",
            ["`score()`"],
        ),
        (
            "import io; saved = io.BytesIO(); torch.save(nn.DataParallel(mlp()).cuda(), saved); saved.seek(0)\n"
            "net = torch.load(saved, weights_only=False)",
            "net.module(x)",
            [],
        ),
    ],
    ids=["alias", "bound", "inherited", "forward", "partly", "forwarded", "unpickled"],
)
def test_bypassed(lab, setup, call, says):
    finding = lab.broken_and_fixed(GENERATOR + setup + LOOP.format(call), "wrapper-bypassed", call, says)
    assert finding.devices == ["cuda:1"]


def test_bypassed_in_a_trainer_class_blames_its_line(lab):
    source = """
class Solver:
    def __init__(self):
        self.net = nn.DataParallel(Net()).cuda()
        self.optimizer = sgd(self.net)
    def step(self, x):
        learn(self.optimizer, self.net(x) if FIXED else self.net.module.score(x))
solver = Solver()
for _ in range(10):
    solver.step(torch.rand(8, 8).cuda())
"""
    lab.broken_and_fixed(GENERATOR + source, "wrapper-bypassed", "self.net.module.score", ["self.net(...)"])


def test_bypassed_in_inference(lab):
    source = """
net = nn.DataParallel(Net()).cuda().eval()
with torch.inference_mode():
    for _ in range(10):
        (net if FIXED else net.module.score)(torch.rand(8, 8).cuda())
"""
    lab.broken_and_fixed(GENERATOR + source, "wrapper-bypassed", "net.module.score")


@pytest.mark.parametrize(
    "source",
    [
        # A brief evaluation each epoch, with and without no_grad.
        """
        net = nn.DataParallel(mlp()).cuda(); optimizer = sgd(net)
        for _ in range(3):
            for _ in range(10):
                learn(optimizer, net(torch.rand(8, 8).cuda()))
            net.module(torch.rand(8, 8).cuda())
            with torch.no_grad():
                for _ in range(3):
                    net.module(torch.rand(8, 8).cuda())
        """,
        # Rebuilt at every step, and used.
        """
        net = mlp().cuda(); optimizer = sgd(net)
        for _ in range(10):
            learn(optimizer, nn.DataParallel(net)(torch.rand(8, 8).cuda()))
        """,
        # forward() called by name still splits the batch.
        """
        net = nn.DataParallel(mlp()).cuda(); optimizer = sgd(net)
        for _ in range(10):
            learn(optimizer, net.forward(torch.rand(8, 8).cuda()))
        """,
        # The function, not the class.
        """
        net = mlp().cuda(); optimizer = sgd(net)
        for _ in range(10):
            learn(optimizer, nn.parallel.data_parallel(net, torch.rand(8, 8).cuda()))
        """,
        # Only the heavy part is wrapped.
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = nn.DataParallel(mlp(64)), nn.Linear(64, 2)
            def forward(self, x):
                return self.head(self.body(x))
        net = Net().cuda(); optimizer = sgd(net)
        for _ in range(10):
            learn(optimizer, net(torch.rand(8, 64).cuda()))
        """,
        # Checkpointing calls the layers again in backward, outside the wrapper.
        """
        from torch.utils.checkpoint import checkpoint
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = mlp()
            def forward(self, x):
                return checkpoint(self.body, x, use_reentrant=False)
        net = nn.DataParallel(Net()).cuda(); optimizer = sgd(net)
        for _ in range(10):
            learn(optimizer, net(torch.rand(8, 8).cuda()))
        """,
        # A subclass with a scatter of its own, and keyword inputs in a dict.
        """
        class Uneven(nn.DataParallel):
            def scatter(self, inputs, kwargs, ids):
                return [(part.to(i),) for part, i in zip(inputs[0].split([2, 6]), ids)], [{}, {}]
        net = Uneven(mlp()).cuda(); optimizer = sgd(net)
        for _ in range(10):
            learn(optimizer, net(torch.rand(8, 8).cuda()))
        """,
    ],
    ids=["evaluation", "rebuilt", "forward", "function", "part", "checkpoint", "subclass"],
)
def test_sound_uses_of_a_wrapper(lab, source):
    run = lab.run(source)
    assert run.is_healthy()
    assert [gpu.state for gpu in run.diagnosis.devices] == ["working", "working"]


def test_discarded_inside_a_helper(lab):
    source = """
    def parallelize(model):
        model = nn.DataParallel(model)
        return model.cuda()
    net = mlp()
    if FIXED:
        net = parallelize(net)
    else:
        parallelize(net)
    optimizer = sgd(net)
    for _ in range(10):
        learn(optimizer, net(torch.rand(8, 8).cuda()))
    """
    lab.broken_and_fixed(
        source, "wrapper-discarded", "model = nn.DataParallel(model)", ["return nn.DataParallel(model)"]
    )


def test_a_wrapper_that_dies_only_with_its_function_was_not_discarded(lab):
    source = """
    def main():
        net = nn.DataParallel(mlp()).cuda(); optimizer = sgd(net)
        for _ in range(10):
            learn(optimizer, net.module(torch.rand(8, 8).cuda()))
    main()
    """
    lab.run(source).only("wrapper-bypassed", "net.module(")


def test_unused_two_levels_down(lab):
    source = """
    class Tower(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp()
            self.parallel = nn.DataParallel(self.layers)
        def forward(self, x):
            return self.parallel(x) if FIXED else self.layers(x)
    net = nn.Sequential(Tower()).cuda(); optimizer = sgd(net)
    for _ in range(10):
        learn(optimizer, net(torch.rand(8, 8).cuda()))
    """
    lab.broken_and_fixed(source, "wrapper-unused", "self.parallel =", ["`Tower`", "self.parallel", "0.layers.0"])


REPLICA = """
{top}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.unrelated = torch.rand(3).cuda()
        {init}
    def helper(self, x):
        return nn.functional.linear(x, self.layer.weight)
    def forward(self, x):
        return {forward}
net = nn.DataParallel(Net()).cuda(); optimizer = sgd(net)
for _ in range(5):
    learn(optimizer, net(torch.rand(8, 8).cuda()))
"""
SCALE = """
class Scale(torch.autograd.Function):
    table = torch.rand(8).cuda()
    @staticmethod
    def forward(ctx, x):
        return x * Scale.table
    @staticmethod
    def backward(ctx, grad):
        return grad
"""
WINDOW = """
class Window:
    def __init__(self):
        self.taps = torch.rand(8).cuda()
    def __call__(self, x):
        return x * self.taps
"""


@pytest.mark.parametrize(
    ("top", "init", "forward", "says"),
    [
        ("", "self.mean = torch.rand(8)", "self.layer(x - self.mean)", ["self.mean", "the CPU", "register_buffer"]),
        ("", "self.masks = [torch.rand(8).cuda()]", "self.layer(x) * self.masks[0]", ["self.masks[0]", "list"]),
        ("", "self.by = {'a': torch.rand(8).cuda()}", "self.layer(x) + self.by['a']", ["self.by['a']", "dict"]),
        (WINDOW, "self.window = Window()", "self.window(self.layer(x))", ["self.window.taps", "helper object"]),
        (SCALE, "pass", "Scale.apply(self.layer(x))", ["Scale.table"]),
        ("TABLE = torch.rand(8).cuda()", "pass", "self.layer(x) * TABLE", ["`TABLE`", "global"]),
        ("", "self.w = nn.Parameter(torch.rand(8)).cuda()", "self.layer(x) * self.w", ["self.w", "nn.Parameter("]),
        ("", "self.extra = [nn.Linear(8, 8).cuda()]", "self.extra[0](self.layer(x))", ["self.extra[0]", "ModuleList"]),
        ("", "pass", "self.layer(x) + torch.zeros(8, device='cuda:0')", ["x.device"]),
    ],
    ids=["cpu", "list", "dict", "helper", "function", "global", "moved-parameter", "layer", "made-in-forward"],
)
def test_unregistered(lab, top, init, forward, says):
    run = lab.run(REPLICA.format(top=top, init=init, forward=forward))
    finding = run.only("unregistered-tensor", says=says)
    assert finding.explains_crash
    assert "unrelated" not in " ".join([finding.title, *finding.evidence])
    assert run.diagnosis.crash.location.line == finding.location.line


@pytest.mark.parametrize(
    ("init", "forward", "says"),
    [
        ("self.run = self.helper", "self.run(x)", ["self.run", "bound method"]),
        ("self.run = lambda x: self.layer(x)", "self.run(x)", ["self.run", "closure"]),
        ("self.named = {'a': self.layer}", "self.named['a'](x)", ["self.named['a']", "ModuleDict"]),
        ("self.all = [self.layer]", "self.all[0](x.to(self.all[0].weight.device)).to(x.device)", ["self.all[0]"]),
    ],
    ids=["bound", "closure", "dict", "no-crash"],
)
def test_replica_uses_original(lab, init, forward, says):
    lab.run(REPLICA.format(top="", init=init, forward=forward)).only("replica-uses-original", says=says)


@pytest.mark.parametrize(
    ("init", "forward"),
    [
        ("self.scale = torch.tensor(2.0)", "self.layer(x) * self.scale"),
        ("self.mean = torch.rand(8).cuda()", "self.layer(x - self.mean.to(x.device))"),
        ("self.all = [self.layer]", "self.layer(x)"),
        ("self.acts = [nn.ReLU()]", "self.acts[0](self.layer(x))"),
    ],
    ids=["scalar", "moved", "unused-alias", "stateless"],
)
def test_sound_replicas(lab, init, forward):
    assert lab.run(REPLICA.format(top="", init=init, forward=forward)).is_healthy()


def test_another_error_in_a_replica_is_not_explained_away(lab):
    run = lab.run(REPLICA.format(top="", init="pass", forward="self.layer(x[:, :3])"))
    assert run.faults == []
    assert "gpuwatch cannot tell why" in run.diagnosis.headline
    assert "x[:, :3]" in run.line(run.diagnosis.crash.location)


SPLIT = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
    def forward(self, batch, extra=None, flag=False):
        return self.layer(batch["rows"] if isinstance(batch, dict) else batch)
net = nn.DataParallel(Net()).cuda(); optimizer = sgd(net)
for step in range(10):
    learn(optimizer, net({}))
"""


def test_mismatch_inside_a_dict(lab):
    source = SPLIT.format('{"rows": torch.rand(16, 8), "weights": torch.rand(16 if FIXED else 2)}')
    says = ["batch['weights']", "8 of the 16 rows", "expand it"]
    finding = lab.broken_and_fixed(source, "split-mismatch", "net({", says, gpus=4)
    assert (finding.devices, finding.corrupts_training, finding.diff) == (["cuda:2", "cuda:3"], True, None)


def test_flags_and_other_values_are_not_split(lab):
    assert lab.run(SPLIT.format("torch.rand(16, 8), 'name', flag=True"), gpus=4).is_healthy()


def test_nine_rows_on_four_gpus(lab):
    source = SPLIT.format("torch.rand(12 if FIXED else 9, 8)")
    finding = lab.broken_and_fixed(source, "batch-too-small", "net(torch", ["3 chunks", "such as 12"], gpus=4)
    assert finding.devices == ["cuda:3"]


def test_a_short_last_batch_is_no_fault_unless_it_crashes(lab):
    assert lab.run(SPLIT.format("torch.rand(1 if step == 9 else 8, 8)")).is_healthy()
    run = lab.run(SPLIT.format("torch.rand(1 if step == 9 else 8, 8), flag=True"))
    assert run.only("batch-too-small", says=["drop_last"]).explains_crash


def test_excluded_unless_the_program_uses_them(lab):
    source = """
    net = nn.DataParallel(mlp().cuda(1), [1, 2]); optimizer = sgd(net)
    teacher = mlp().cuda(0)
    for _ in range(10):
        x = torch.rand(8, 8)
        if FIXED:
            x = teacher(x.cuda(0)).detach()
        else:
            teacher.cpu()
        learn(optimizer, net(x.cuda(1)))
    """
    assert lab.run(source, "--fixed", gpus=3).is_healthy()
    assert lab.run(source, gpus=4).only("device-excluded", "[1, 2]").devices == ["cuda:3"]


def test_gathered_feature_maps(lab):
    source = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(1, 64, 1)
        def forward(self, x):
            maps = self.conv(x)
            return {"out": maps.square().mean((1, 2, 3)) if FIXED else maps}
    net = nn.DataParallel(Net()).cuda(); optimizer = sgd(net)
    for _ in range(4):
        learn(optimizer, net(torch.rand(16, 1, 64, 64).cuda())["out"])
    """
    lab.broken_and_fixed(source, "gather-imbalance", "net(torch", ["(16, 64, 64, 64)", "16 MiB"], gpus=4)


def test_a_surplus_from_optimizer_state_is_no_gather(lab):
    source = """
    net = nn.DataParallel(mlp(1536)).cuda(); optimizer = torch.optim.Adam(net.parameters())
    for _ in range(3):
        learn(optimizer, net(torch.rand(768, 1536).cuda()))
    """
    assert lab.run(source).is_healthy()


def test_a_lookup_in_a_large_table_is_little_work(lab):
    source = """
    net = nn.DataParallel(nn.Sequential(nn.Embedding(50_000, 64), mlp(64))).cuda(); optimizer = sgd(net)
    for _ in range(5):
        tokens = torch.randint(50_000, (8, 4)).cuda()
        learn(optimizer, net(tokens) - net.module[0](tokens))
    """
    assert lab.run(source).is_healthy()


def test_a_small_wrapped_part_does_not_excuse_a_large_bare_one(lab):
    source = """
    large, small = mlp(128).cuda(), nn.DataParallel(nn.Linear(128, 1)).cuda(); optimizer = sgd(large, small)
    large = nn.DataParallel(large) if FIXED else large
    for _ in range(5):
        features = large(torch.rand(8, 128).cuda())
        learn(optimizer, small(features))
    """
    lab.broken_and_fixed(source, "not-parallelized", "large(torch", ["small wrapped part"])


@pytest.mark.parametrize(
    ("wrapping", "id", "says"),
    [
        ("for part in (net,):\n    part = nn.DataParallel(part)\ndel part", "wrapper-discarded", "loop variable"),
        ("def wrap(part):\n    nn.DataParallel(part)\nwrap(net)", "wrapper-discarded", "return nn.DataParallel(part)"),
        ("nn.DataParallel(net).load_state_dict({}, strict=False)", "not-parallelized", "torchrun"),
        ("net = nn.DataParallel(nn.DataParallel(net))", "unregistered-tensor", "twice"),
    ],
    ids=["loop", "helper", "checkpoint-keys", "twice"],
)
def test_no_diff_where_assigning_the_wrapper_would_not_help(lab, wrapping, id, says):
    run = lab.run(f"net = mlp().cuda()\n{wrapping}" + LOOP.format("net(x)"))
    assert run.only(id, says=[says]).diff is None


@pytest.mark.parametrize(
    ("extra", "says"),
    [("torch.rand(1, 16, 4)", "extra.transpose(0, 1)"), ("[torch.rand(n, 4) for n in (1, 5)]", "not the list")],
    ids=["hidden-state", "boxes"],
)
def test_the_advice_fits_the_argument(lab, extra, says):
    lab.run(SPLIT.format(f"torch.rand(16, 8), {extra}")).only("split-mismatch", says=[says])


def test_a_decorated_method_goes_by_its_own_name(lab):
    source = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()
        @torch.enable_grad()
        def encode(self, x):
            return self.body(x)
    net = nn.DataParallel(Net()).cuda(); optimizer = sgd(net); encode = net.module.encode
    for _ in range(5):
        learn(optimizer, encode(torch.rand(8, 8).cuda()))
    """
    lab.run(source).only("wrapper-bypassed", "learn(", ["Call `encode()`", "call `net(...)`"])


def test_a_crash_deep_inside_a_model_is_still_explained(lab):
    source = """
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.factors = torch.ones(8).cuda()
        def forward(self, x):
            return x * self.factors
    net = nn.Sequential(mlp(), Scale())
    for _ in range(20):
        net = nn.Sequential(net)
    nn.DataParallel(net.cuda())(torch.rand(8, 8).cuda())
    """
    assert lab.run(source).only("unregistered-tensor", "self.factors").explains_crash

"""What a stack says the host was doing."""

import pytest

from gpuwatch.analysis.timing.activities import Activity as A
from gpuwatch.analysis.timing.activities import calling_frame, classify
from support import builder as loop
from support.builder import Builder, library, user

IN_DATASET = (*loop.LOADING, user(20, "image.cuda()", "Rows.__getitem__"))
IN_LIGHTNING = (user(1, "trainer.fit(net)"), library("lightning/pytorch/loops/fit_loop.py", "_FitLoop.run"))
CLOSURE = user(30, "score(batch)", "Net.training_step")

# The stack, its activity if the sample came on time, and its activity if the sample waited for the GIL.
STACKS = {
    "no stack": ((), A.OTHER_PYTHON, A.OTHER_PYTHON),
    "the user's own function": (loop.LOGGING, A.OTHER_PYTHON, A.OTHER_PYTHON),
    "a module call": (loop.FORWARD, A.FORWARD, A.FORWARD),
    "backward": (loop.BACKWARD, A.BACKWARD, A.BACKWARD),
    "an optimizer": (loop.OPTIMIZER, A.OPTIMIZER, A.OPTIMIZER),
    "a loader": (loop.LOADING, A.DATA_LOADING, A.DATA_LOADING),
    "a copy inside a dataset": (IN_DATASET, A.DATA_LOADING, A.DATA_LOADING),
    "a model inside a loader": ((*loop.LOADING, *loop.FORWARD), A.DATA_LOADING, A.DATA_LOADING),
    "a loader on Windows": ((library(r"torch\utils\data\dataloader.py", "f"),), A.DATA_LOADING, A.DATA_LOADING),
    "torch.save": (loop.SAVING, A.SAVING, A.SAVING),
    "torch.load": ((library("torch/serialization.py", "load"),), A.OTHER_PYTHON, A.OTHER_PYTHON),
    "a compile inside forward": (
        (*loop.FORWARD, library("torch/_dynamo/convert_frame.py", "_compile")),
        A.COMPILING,
        A.COMPILING,
    ),
    "a barrier": ((library("torch/distributed/distributed_c10d.py", "barrier"),), A.COMMUNICATION, A.COMMUNICATION),
    "a copy": (loop.COPYING, A.COPYING, A.COPYING),
    "a tensor made on a device": ((user(1, "torch.tensor(rows, device=gpu)"),), A.COPYING, A.COPYING),
    "a tensor made on the host": ((user(1, "torch.tensor(rows)"),), A.OTHER_PYTHON, A.OTHER_PYTHON),
    "item()": (loop.READING, A.READING_VALUES, A.READING_VALUES),
    "item() inside forward": ((*loop.FORWARD, user(21, "x.item()")), A.READING_VALUES, A.READING_VALUES),
    "float() of a tensor or of a text": ((user(1, "float(value)"),), A.READING_VALUES, A.OTHER_PYTHON),
    "a test of truth": ((user(1, "loss > 1", tests_truth=True),), A.READING_VALUES, A.OTHER_PYTHON),
    "a call whose argument is item()": ((user(1, "log(loss.item())"),), A.OTHER_PYTHON, A.OTHER_PYTHON),
    "the same as a whole line": ((user(1, "log(loss.item())", whole_line=True),), A.READING_VALUES, A.READING_VALUES),
    "a tensor operation outside the model": ((user(1, "F.mse_loss(a, b)"),), A.FORWARD, A.OTHER_PYTHON),
    "the user's forward()": ((*loop.FORWARD, user(21, "a + b")), A.FORWARD, A.OTHER_PYTHON),
    "sleep inside forward": ((*loop.FORWARD, user(21, "time.sleep(1)")), A.OTHER_PYTHON, A.OTHER_PYTHON),
    "numpy inside forward": ((*loop.FORWARD, library("numpy/linalg.py", "svd")), A.OTHER_PYTHON, A.OTHER_PYTHON),
    "a framework's loop": (IN_LIGHTNING, A.FRAMEWORK, A.FRAMEWORK),
    "a closure of an optimizer": ((*loop.OPTIMIZER, CLOSURE), A.OPTIMIZER, A.OTHER_PYTHON),
    "Lightning's step as that closure": ((*IN_LIGHTNING, loop.OPTIMIZER[1], CLOSURE), A.OTHER_PYTHON, A.OTHER_PYTHON),
}


@pytest.mark.parametrize(("stack", "on_time", "late"), STACKS.values(), ids=STACKS)
def test_a_stack_has_an_activity(stack, on_time, late):
    assert classify(stack) == (on_time, late)


def test_the_calling_line_is_the_loops_for_a_loader_and_the_innermost_for_a_model():
    assert calling_frame(IN_DATASET).line == 2
    assert calling_frame((*loop.FORWARD, user(21, "a + b"))).line == 21
    assert calling_frame(loop.FORWARD[1:]) is None


@pytest.mark.parametrize(
    ("stack", "late", "activity"),
    [
        ((user(1, "float(value)"),), 0.001, A.READING_VALUES),
        ((user(1, "float(value)"),), 0.005, A.OTHER_PYTHON),
        (loop.FORWARD, 0.005, A.FORWARD),
        (loop.FORWARD, 0.03, A.OTHER_PYTHON),  # no launch holds the GIL so long, so the line before it did
    ],
)
def test_how_late_a_sample_came_chooses_its_activity(stack, late, activity):
    (samples,) = Builder().spend(1, stack, late=late).measure().samples.values()
    assert set(samples.activity[1:].tolist()) == {activity}

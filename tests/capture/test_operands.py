"""What the close look reads from a frame that is stopped inside a C call. It needs no GPU."""

import _thread
import sys
import threading
import time
import weakref

import pytest

from gpuwatch.capture.close_look.expressions import expression_at
from gpuwatch.capture.close_look.variables import read_variables

pytestmark = pytest.mark.realtime


class Thing:
    pass


@pytest.fixture
def stopped():
    """Runs a function until it blocks on the lock that it is handed. Returns its frame, and a way to let it end."""

    def run(function):
        lock, results = _thread.allocate_lock(), []
        lock.acquire()
        thread = threading.Thread(target=lambda: results.append(function(lock)), daemon=True)
        thread.start()
        time.sleep(0.1)

        def finish():
            lock.release()
            thread.join(5)
            return results

        return sys._current_frames()[thread.ident], finish

    return run


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 knows only the line")
def test_only_the_running_expression_counts(stopped):
    def work(lock):
        other, box = 1, Thing()
        box.wait = True
        return other + lock.acquire(box.wait, float("9"))

    frame, finish = stopped(work)
    expression = expression_at(frame.f_code, frame.f_lasti)
    assert (expression.paths, expression.texts) == ([["lock", "acquire"], ["box", "wait"], ["float"]], ["9"])
    assert finish() == [2]


def test_a_variable_that_was_read_can_still_be_freed(stopped):
    def work(lock):
        thing = Thing()
        alive = weakref.ref(thing)
        lock.acquire()
        del thing
        return alive()

    frame, finish = stopped(work)
    assert {name: type(value) for name, value in read_variables(frame, ["thing", "Thing"], False).items()} == {
        "thing": Thing,
        "Thing": type,
    }
    assert finish() == [None]


@pytest.mark.parametrize("install", [sys.setprofile, sys.settrace])
def test_a_read_during_a_tracers_callback_deletes_no_variable(stopped, install):
    def work(lock):
        def observe(frame, event, argument):
            if frame.f_code.co_name == "traced" and event == "call":
                frame.f_locals  # noqa: B018
                lock.acquire()

        def traced(value):
            return value

        install(observe)
        return traced(7)

    callback, finish = stopped(work)
    values = read_variables(callback.f_back, ["value"], is_traced=True)
    assert (values, finish()) == (None if sys.version_info < (3, 11) else {"value": 7}, [7])


def test_locals_that_someone_else_holds_stay_as_they_are(stopped):
    def work(lock):
        value = 7
        held = sys._getframe().f_locals
        lock.acquire()
        return held["value"] + value

    frame, finish = stopped(work)
    assert (read_variables(frame, ["value"], False), finish()) == ({"value": 7}, [14])

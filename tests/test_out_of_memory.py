"""Each allocation of a call fails in turn."""

import contextlib
import itertools

import numpy as np
import pytest
from ledger import Ledger, keep_no_spares
from routes import blank, each_route, forget_all_plans, on_the_host, overlapping, same_bits, uploaded
from support import normal

import nbkern as nk
from nbkern.memory import device_pool
from nbkern.runtime.driver import cu


class Shortage:
    """The driver refuses one request, however often nbkern repeats it."""

    def __init__(self, patch):
        keep_no_spares(patch)
        self.ledger, self.left, request = Ledger(patch), -1, device_pool._from_driver

        def counting(size, stream):
            self.left -= 1
            with pytest.MonkeyPatch.context() as meanwhile:
                if self.left == -1:
                    full = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, 0
                    meanwhile.setattr(cu, "cuMemAllocFromPoolAsync", lambda *given: full)
                return request(size, stream)

        patch.setattr(device_pool, "_from_driver", counting)
        patch.setattr(device_pool, "_collect_and_trim", device_pool.trim)  # a collection takes longer than the call

    def _strikes(self, k, scenario):
        """Whether the call makes that many allocations."""
        attempt, intact, right = scenario()
        forget_all_plans()  # a plan may allocate too
        self.left, failed = k, False
        try:
            got = attempt()  # it may find another way
        except nk.OutOfMemoryError:
            failed = True
        struck, self.left = self.left < 0, -1
        assert struck or not failed
        if failed:
            intact()
            got = attempt()
        right(got)
        return struck

    def strike_each(self, scenario):
        """`scenario()` gives a call, a check for when it has failed, and a check of its result."""
        for k in itertools.count():
            struck = self._strikes(k, scenario)
            assert not self.ledger.leaked(), f"after allocation {k} failed"
            if not struck:
                return k


def allocations(route, monkeypatch, attempt, place=uploaded):
    """How many `attempt(inputs)` makes. Each has failed, and left the inputs as they were."""
    arrays = route.draw()
    want = route.expected(arrays)

    def scenario():
        inputs = place(arrays)
        return lambda: attempt(inputs), lambda: same_bits(inputs, arrays), lambda got: route.verify(got, want)

    return Shortage(monkeypatch).strike_each(scenario)


def several(route):
    return route.plain and not route.recorded


@each_route(lambda route: not route.recorded and route.name != "to_host", slice(3, 4))
def test_on_device_arrays(route, monkeypatch):
    assert allocations(route, monkeypatch, route)


@each_route(lambda route: route.operation not in ("SGD", "Adam", "AdamW"), slice(0, None, 14))
def test_on_host_arrays(route, monkeypatch):
    assert allocations(route, monkeypatch, route, lambda arrays: [each.copy("K") for each in arrays])


@each_route(lambda route: route.plain, slice(6, None, 16))
def test_with_out_over_an_input(route, monkeypatch):
    arrays = route.draw()
    want, likes = route.expected(arrays), on_the_host(route(uploaded(arrays)))
    largest = max(range(len(likes)), key=lambda i: likes[i].size)

    def scenario():
        inputs, outs = uploaded(arrays), [blank(each)[1] for each in likes]
        inputs[0], outs[largest] = overlapping(arrays[0], likes[largest])
        return lambda: route(inputs, outs), lambda: same_bits(inputs, arrays), lambda got: route.verify(outs, want)

    assert Shortage(monkeypatch).strike_each(scenario)


@each_route(several, slice(3, 4))
@pytest.mark.parametrize("caught", ["outside", "inside"])
def test_in_a_graph(route, monkeypatch, caught):
    def record_and_replay(inputs):
        with nk.Graph() as graph:
            got = None
            with contextlib.suppress(*[nk.OutOfMemoryError] * (caught == "inside")):
                got = route(inputs)
            got = got or route(inputs)
        graph.replay()
        return got

    assert allocations(route, monkeypatch, record_and_replay)


class Training:
    """One parameter has gaps and one is transposed, so each of them is staged."""

    def __init__(self, name):
        wide, small = uploaded(normal((3, 8), (2, 3)))
        self.params = [wide[:, ::2].T, small.T]
        self.copies = [nk.zeros(each.shape, "bfloat16") for each in self.params]
        self.optimizer = getattr(nk, name)(self.params, 0.1, *[0.9] * (name == "SGD"), copies=self.copies)
        self.grads, self.scale, self.skip = normal((4, 3), (3, 2)), *uploaded([np.float16(2), np.int32(0)])

    def step(self):
        self.optimizer.step(self.grads, grad_scale=self.scale, skip=self.skip)

    def state(self):
        return on_the_host([*self.params, *self.copies, *self.optimizer.state_dict().values()])


each_optimizer = pytest.mark.parametrize(
    "name", [pytest.param("SGD", marks=pytest.mark.gpu), pytest.param("Adam", marks=pytest.mark.gpu), "AdamW"]
)


def changes(name, monkeypatch, change):
    """How many allocations `change(training)` makes. It happens whole or not at all."""
    rehearsal = Training(name)
    before = rehearsal.state()
    change(rehearsal)
    after = rehearsal.state()

    def scenario():
        training = Training(name)
        intact, right = lambda: same_bits(training.state(), before), lambda got: same_bits(training.state(), after)
        return lambda: change(training), intact, right

    return Shortage(monkeypatch).strike_each(scenario)


@each_optimizer
def test_a_step_happens_whole_or_not_at_all(name, monkeypatch):
    assert changes(name, monkeypatch, Training.step) > 4


@each_optimizer
def test_a_state_is_loaded_whole_or_not_at_all(name, monkeypatch):
    """It is in C order, as a file may have it, and the moments are not."""
    fresh = Training(name).optimizer.state_dict()
    state = {key: np.array(x + ("." in key), order="C") for key, x in fresh.items()}
    changes(name, monkeypatch, lambda training: training.optimizer.load_state_dict(state))

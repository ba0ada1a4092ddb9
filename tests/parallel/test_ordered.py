"""The ordered map, on threads and processes. tests/services has it on Ray."""

import os
import sys
import threading
import time
from contextlib import closing
from itertools import count
from unittest.mock import Mock

import pytest

from infeed.errors import BadExample
from infeed.parallel.ordered import checked_map, ordered_map

ENGINES = pytest.mark.parametrize("engine", ["threads", "processes"])
HERE = os.getpid(), threading.get_ident()


@ENGINES
def test_results_come_in_order_until_an_error_which_keeps_its_parts(engine):
    def work(number):
        time.sleep(0.01 * (number % 3))
        if number == 20:
            raise BadExample("Example 20", "too long", "it is too long", "Cut it.", index=20)
        return number * number

    results = ordered_map(work, count(), engine, workers=2)
    assert [next(results) for _ in range(20)] == [number * number for number in range(20)]
    with pytest.raises(BadExample) as caught:
        next(results)
    assert (caught.value.kind, caught.value.index) == ("too long", 20)


@ENGINES
@pytest.mark.parametrize(("tasks", "workers", "is_here"), [(4, 1, True), (5, 1, False), (5, 0, True)])
def test_the_amount_of_work_decides_where_it_runs(engine, tasks, workers, is_here):
    places = ordered_map(lambda _: (os.getpid(), threading.get_ident()), range(tasks), engine, workers, least=5)
    assert [place == HERE for place in places] == [is_here] * tasks


@pytest.mark.parametrize(("tasks", "processes"), [(4, 1), (5, 2)])
def test_checked_work_goes_to_processes_by_its_amount(tasks, processes):
    found = list(checked_map(lambda i: (i, os.getpid()), int, tasks, lambda a, b: a[0] == b[0], None, least=5))
    assert [i for i, _ in found] == list(range(tasks))
    assert len({pid == os.getpid() for _, pid in found}) == processes


def test_closing_ends_the_processes():
    with closing(ordered_map(lambda _: os.getpid(), count(), "processes", workers=1)) as results:
        pid = next(results)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_local_processes_stand_in_for_a_ray_that_is_not_running_but_not_for_one_that_was_named(monkeypatch):
    ray = Mock(**{"is_initialized.return_value": False, "init.side_effect": ConnectionError("no answer")})
    ray.__name__, ray.__version__ = "ray", "2.61.0"
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with pytest.warns(UserWarning, match="No Ray is running"):
        assert os.getpid() not in list(ordered_map(lambda _: os.getpid(), range(2), "ray", workers=1))
    ray.init.assert_called_once_with(address="auto")
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with pytest.raises(ConnectionError):
        list(ordered_map(abs, range(2), "ray"))

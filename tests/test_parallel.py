import threading
import time

import pytest
from threadpoolctl import threadpool_info

from mmcore import _parallel
from mmcore._parallel import map_in_threads


@pytest.fixture(params=[1, 3], autouse=True)
def thread_count(request, monkeypatch):
    monkeypatch.setattr(_parallel, "get_thread_count", lambda: request.param)


def test_results_are_in_order():
    def square_slowly(number):
        time.sleep(0.002 * (number % 3))
        return number**2

    assert map_in_threads(square_slowly, range(40)) == [number**2 for number in range(40)]
    assert map_in_threads(square_slowly, []) == []


def test_earliest_error_is_raised_and_stops_the_work():
    started = []

    def fail(number):
        started.append(number)
        time.sleep(0.05 if number == 0 else 0)
        raise ValueError(number)

    with pytest.raises(ValueError, match=r"^0$"):
        map_in_threads(fail, range(100))
    assert len(started) < 20


def test_large_items_and_callbacks_run_on_the_calling_thread():
    threads = []
    identifiers = map_in_threads(
        lambda _: threading.get_ident(),
        range(6),
        lambda: threads.append(threading.get_ident()),
        lambda number: number == 4,
    )
    assert [identifiers[4], *threads] == [threading.get_ident()] * 7


def test_nested_maps_restore_the_thread_limits():
    before = threadpool_info()
    assert map_in_threads(lambda count: sum(map_in_threads(abs, range(count))), [3, 4]) == [3, 6]
    assert threadpool_info() == before

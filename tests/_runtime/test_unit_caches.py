"""The caches of results, and the bound on compiled programs."""

import numpy as np

from sdeprob._runtime import compiling
from sdeprob._runtime.caching import cached_by_value, kept_with_first


def test_the_function_used_least_recently_drops_its_programs(monkeypatch):
    monkeypatch.setattr(compiling, "_functions", [])
    monkeypatch.setattr(compiling, "_MOST_PROGRAMS", 2)
    traced = []

    def identity(name):
        def function(x):
            traced.append(name)
            return x

        return compiling.jit(function)

    functions = {name: identity(name) for name in "abc"}
    for name in "abac":
        functions[name](1.0)
    assert traced == ["a", "b", "c"]

    # The last call made a third program, and that of "b" was used longest ago.
    assert [function.programs for function in functions.values()] == [1, 0, 1]
    functions["a"](1.0)
    functions["b"](1.0)
    assert traced == ["a", "b", "c", "b"]


def test_a_cache_by_value_tells_apart_contents_shapes_types_and_structures():
    calls = []
    function = cached_by_value(calls.append)
    zeros = np.zeros(2)
    different = [zeros, zeros + 1, zeros[None], zeros.astype(np.int64), [zeros]]
    for argument in [*different, zeros.copy(), [zeros.copy()]]:
        function(argument)
    assert len(calls) == len(different)


def test_results_are_kept_for_each_object_and_argument():
    class Counter:
        calls = 0

        @kept_with_first
        def count(self, array):
            self.calls += 1
            return self.calls

    counter = Counter()
    assert [counter.count(np.array([value])) for value in (5, 6, 5)] == [1, 2, 1]
    assert Counter().count(np.array([6])) == 1

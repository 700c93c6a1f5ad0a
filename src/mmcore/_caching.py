"""A cached property that is safe across ``fork``."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property:
        """Like `functools.cached_property`, without the class-wide lock of Python 3.11.

        A child process inherits that lock if another thread holds it during ``fork``, and then
        blocks forever. Without it, two threads may both compute the value, as in Python 3.12.
        """

        def __init__(self, compute_value: Callable[[Any], Any]) -> None:
            self._compute_value = compute_value
            self.__doc__ = compute_value.__doc__

        def __set_name__(self, owner: type, name: str) -> None:
            self._name = name

        def __get__(self, instance: object, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self._name, self._compute_value(instance))

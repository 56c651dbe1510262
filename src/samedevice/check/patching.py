"""Changes to other packages that can all be taken back."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    """Closing it undoes every change, last first."""

    closed = False
    _watcher: _ImportWatcher | None = None

    def close(self) -> None:
        self.closed = True
        super().close()

    def set(self, owner: Any, **values: Any) -> None:
        for name, value in values.items():
            previous = vars(owner).get(name, _ABSENT)
            setattr(owner, name, value)
            if previous is _ABSENT:
                self.callback(delattr, owner, name)
            else:
                self.callback(setattr, owner, name, previous)

    def set_item(self, mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        if key in mapping:
            self.callback(mapping.__setitem__, key, mapping[key])
        else:
            self.callback(mapping.pop, key, None)
        mapping[key] = value

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Route a function or method through `around(original, *args, **kwargs)`."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.closed:  # a `from ... import` kept it
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        if isinstance(owner, ModuleType):  # so that it can be pickled by name
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        self.set(owner, **{name: wrapper})

    def when_imported(self, name: str, patch: Callable[[ModuleType], object]) -> None:
        """Call `patch` on a module as soon as it is loaded, without loading it."""
        if sys.modules.get(name) is not None:  # None marks one that must not be imported
            patch(sys.modules[name])
            return
        if self._watcher is None:  # one for all, since every import has to ask it
            self._watcher = _ImportWatcher()
            sys.meta_path.insert(0, self._watcher)
            self.callback(self._watcher.stop)
        self._watcher.waiting.setdefault(name, []).append(patch)

    def wrap_when_imported(self, module: str, path: str, around: Callable[..., Any]) -> None:
        """`wrap` the `function` or `Class.method` at `path`, as soon as its module is loaded."""
        self.when_imported(module, lambda loaded: self.wrap_path(loaded, path, around))

    def wrap_path(self, module: ModuleType, path: str, around: Callable[..., Any]) -> None:
        *owners, name = path.split(".")
        self.wrap(functools.reduce(getattr, owners, module), name, around)


class _ImportWatcher:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], object]]] = {}
        self._searching: set[str] = set()

    def stop(self) -> None:
        self.waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            loaded = functools.partial(self._loaded, name)
            spec.loader = _PatchingLoader(spec, loaded)  # type: ignore[assignment]
        return spec

    def _loaded(self, name: str, module: ModuleType) -> None:
        for patch in tuple(self.waiting.get(name, ())):
            patch(module)


class _PatchingLoader:
    def __init__(self, spec: ModuleSpec, loaded: Callable[[ModuleType], None]) -> None:
        self._spec, self._loaded = spec, loaded
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._loaded(module)

"""The guard of `sd.simulate(values=False)`: changes stand, but placeholders replace no file."""

from __future__ import annotations

import os
from collections.abc import Callable

from samedevice.check.files.guard import Guard, Path
from samedevice.check.files.log import PLACEHOLDERS_SAVED, lstat
from samedevice.check.files.places import is_within
from samedevice.check.files.undo import Undo


class RefusingGuard(Guard):
    def __init__(self, folder: str, fail: Callable[[str], Exception]) -> None:
        super().__init__(folder, fail)
        self._with_placeholders: set[str] = set()
        self._opened_raw: set[str] = set()
        self._are_at_large = False
        """Whether placeholders have become arrays or bytes, which cannot be followed."""

    def before_write(self, path: Path, truncates: bool = True, is_raw: bool = False) -> None:
        real = self.resolve(path, follow=True)
        if real and (truncates or not os.path.lexists(real)):
            super().before_write(real)
            if is_raw:
                self._opened_raw.add(real)
            if is_raw and self._are_at_large:
                self.before_saving_placeholders(real)

    def before_link(self, source: Path, target: Path) -> None:
        self.before_create(target)

    def before_saving_placeholders(self, path: Path | None) -> None:
        if path is None:  # `pickle.dump` and `np.save` may be about to fill a file that is open
            waiting = [each for each in self._opened_raw if _is_empty(each)]
            self._refuse_if_replacing(waiting)
            self._are_at_large = True
        else:
            waiting = list(filter(None, [self.resolve(path, follow=True)]))
            with self.locked():  # safetensors has not opened it yet
                if waiting and os.path.isfile(waiting[0]) and not self.log.is_new(waiting[0]):
                    raise self._fail(_refusal(waiting[0]))
            self._refuse_if_replacing(waiting)
        self._with_placeholders.update(waiting)
        if waiting:
            with self.locked():
                self.log.append("mark", PLACEHOLDERS_SAVED)

    def rename(self, source: Path, target: Path, act: Callable[[], object]) -> None:
        old, new = self.resolve(source), self.resolve(target)
        if old and new and any(is_within(path, [old]) for path in self._with_placeholders):
            with self.locked():
                if os.path.lexists(new) and not self.log.is_new(new):
                    raise self._fail(_refusal(new))
            self._refuse_if_replacing([new])
            self._with_placeholders.add(new)
        super().rename(source, target, act)

    def _refuse_if_replacing(self, paths: list[str]) -> None:
        if not paths:
            return
        with self.locked():
            undo = Undo(self.log)
            kept = [(slot, home) for slot, home in undo.originals() if undo.is_kept(slot)]
            if replaced := [(slot, home) for slot, home in kept if is_within(home, paths)]:
                for slot, home in replaced:
                    undo.put_back(slot, home)
                self._opened_raw.difference_update(paths)
                raise self._fail(_refusal(replaced[0][1]))


def _refusal(path: str) -> str:
    return f"without values, this would save placeholders over {path}, which is left as it was"


def _is_empty(path: str) -> bool:
    found = lstat(path)
    return found is not None and not found.st_size

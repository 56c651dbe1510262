"""Arrays to a device, through a function, and back, many times over."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from samedevice.placement.crossing import Inlet, Outlet, download
from samedevice.placement.recording import Recording

Tensors = dict[str, Tensor]


class RoundTrip:
    """Write into `inputs`, and call it: one upload, one download, and no gradient.

    A function that `is_fixed` runs the same operators whatever the values. It is called once, and
    from then on replayed in the same memory. Each call overwrites the last one's arrays.
    """

    def __init__(
        self,
        function: Callable[[Tensors], Tensors],
        example: Mapping[str, np.ndarray],
        device: torch.device,
        *,
        is_fixed: bool,
    ) -> None:
        self._function, self._is_fixed, self._inlet = function, is_fixed, Inlet(example, device)
        self.inputs = self._inlet.arrays
        self._recording: Recording | None = None
        self._inference = torch.inference_mode()

    def __call__(self) -> dict[str, np.ndarray]:
        self._inlet.send()
        if not self._is_fixed:
            # Not inference mode: a tensor that the function keeps could then never train.
            with torch.no_grad():
                return download(self._function(self._inlet.tensors))
        with self._inference:
            if self._recording is None:
                self._record()
            else:
                self._recording.replay()
            return self._outlet.fetch()

    def _record(self) -> None:
        with Recording() as recording:
            results = self._function(self._inlet.tensors)
            results = {k: t if t.is_contiguous() else t.contiguous() for k, t in results.items()}
        self._outlet, self._recording = Outlet(results), recording

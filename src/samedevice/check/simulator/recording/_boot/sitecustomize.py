"""Python runs this at start-up in every process that a simulation starts, by way of PYTHONPATH."""

import importlib.util
import os
import sys


def _run_hidden_sitecustomize() -> None:
    """Step out of the path, and run the `sitecustomize` that this one stood in front of."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    this = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


try:
    _run_hidden_sitecustomize()
finally:
    # The program may start some other interpreter, which need not have samedevice.
    if importlib.util.find_spec("samedevice"):
        from samedevice.check.simulator.recording.processes import adopt_this_process

        adopt_this_process()

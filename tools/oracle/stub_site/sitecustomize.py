"""On PYTHONPATH, this lets whole programs run on the stub runtime.

The stub cannot stand in for cuDNN, and validating a distribution reads values that it never made.
"""

from samedevice.check.patching import Patches


def _configure(torch):
    torch.backends.cudnn.enabled = False
    torch.distributions.Distribution.set_default_validate_args(False)


Patches().when_imported("torch", _configure)

"""What the GPU can run of this build."""

import re

import torch

from torchops._library import BUILD


def usable_capability():
    """The GPU's own, unless the build has code only for GPUs before Hopper, as one for `8.0+PTX` has."""
    built = [(int(major), int(minor)) for major, minor in re.findall(r"(\d+)\.(\d)", BUILD["architectures"])]
    capability = torch.cuda.get_device_capability()
    return min(capability, max(built)) if built and max(built) < (9, 0) else capability

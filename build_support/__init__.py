"""How torchops is compiled and packaged. None of this is installed."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for later GPUs.
PORTABLE_ARCHITECTURES = "8.0;9.0+PTX"

"""Puts torch's NCCL back. BMTrain requires an older one, which installs over it."""

import subprocess
import sys
from importlib.metadata import requires

for requirement in requires("torch") or ():
    if requirement.startswith("nvidia-nccl"):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--force-reinstall", "--no-deps"]
        subprocess.run([*pip, requirement], check=True)

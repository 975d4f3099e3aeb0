"""What the benchmarks share."""

import argparse
import platform
import resource
import subprocess
import sys
import time
from pathlib import Path

import torch

import instrlens as il
from instrlens.results import library_versions

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))  # For its tiny models and simulated GPUs.


def arguments(description, **defaults):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device")
    parser.add_argument("--dtype")
    for name, value in defaults.items():
        parser.add_argument(f"--{name}", type=type(value), default=value)
    return parser.parse_args()


def load(args):
    model = il.load(args.model, device=args.device, dtype=args.dtype)
    print(
        f"# {il.Lens(model)}, {platform.machine()}, {torch.get_num_threads()} threads, {library_versions()}"
    )
    return model


def timed(function):
    """Seconds, and what the function returned."""
    start = time.perf_counter()
    value = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, value


def peak_mb():
    """This process's peak memory: on the GPU if one is in use, otherwise resident."""
    if torch.cuda.is_available() and torch.cuda.max_memory_allocated():
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def in_new_process(*extra):
    """The numbers on the last line that this script prints with more arguments. Peak memory needs a new process."""
    command = [sys.executable, *sys.argv, *map(str, extra)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [float(word) for word in output.splitlines()[-1].split()]

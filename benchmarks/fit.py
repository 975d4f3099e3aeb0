"""The CPU time of a default fit with its report, against the default fit of an earlier commit.

It takes about half an hour for each method on one core. `--methods` with `--against ''` times today's fits alone.
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile

import common

args = common.arguments(__doc__, against="766d190", methods="KVBoost,HeadBoost")
# Each fit runs in a process of its own, which imports the instrlens in its folder.
FIT = """
import contextlib, sys, time
import instrlens as il

replies = {
    "What is the capital of Italy?": "Captain! The capital of Italy is Rome.",
    "What is the opposite of hot?": "Captain! The opposite of hot is cold.",
    "What color is grass?": "Captain! Grass is green.",
    "What do bees make?": "Captain! Bees make honey.",
    "Who wrote Hamlet?": "Captain! Shakespeare wrote Hamlet.",
    "What is the largest planet?": "Captain! The largest planet is Jupiter.",
}
rule = "Begin every reply with the word Captain."
prompts = [il.Prompt(instruction=rule, context=request, system=True) for request in replies]
model = il.load(sys.argv[1], device=sys.argv[3] or None, dtype=sys.argv[4] or None)
start = time.process_time()
with contextlib.suppress(il.FitError):  # A refused fit has done all of its work too.
    getattr(il, sys.argv[2]).fit(model, prompts, list(replies.values()), progress=False)
print(time.process_time() - start)
"""


def seconds(folder, method):
    command = [sys.executable, "-c", FIT, args.model, method, args.device or "", args.dtype or ""]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return float(subprocess.check_output(command, cwd=folder, env=environment, text=True).split()[-1])


before = None
if args.against:
    archive = subprocess.check_output(["git", "archive", args.against, "instrlens"], cwd=common.ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        before = seconds(folder, "HeadBoost")
    print(f"HeadBoost at {args.against}: {before:.0f} s", flush=True)
for method in args.methods.split(","):
    now = seconds(common.ROOT, method)
    print(f"{method}: {now:.0f} s" + (f", {now / before:.2f} times as long" if before else ""), flush=True)

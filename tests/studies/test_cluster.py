"""A study on two real worker processes, which are killed for real."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import asdict

import dask
import psutil
import pytest
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context

import instrlens as il
from instrlens.results.store import digest
from instrlens.studies.config import read_config

# Runs in each worker. It logs loads and shards, and dies or waits at a shard if a file says so.
SPY = """
import os, pathlib, signal, time
from instrlens.studies import jobs
from instrlens.models import load
from instrlens.analyses.onset import measure_pairs as measure

root = pathlib.Path({root!r})

def note(log, what):
    with open(root / log, "a") as file:
        print(os.getpid(), what, file=file)

def loading(name, **options):
    note("loads", name)
    return load(name, **options)

def measuring(engine, prepared, *args, **options):
    if prepared[0].index == 6:
        try:
            (root / "die").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        except FileNotFoundError:
            pass
        while (root / "wait").exists():
            time.sleep(0.05)
    note("shards", prepared[0].index)
    return measure(engine, prepared, *args, **options)

jobs.load, jobs.measure_pairs = loading, measuring
"""
# Even without a dashboard the scheduler serves HTTP, by default on every interface.
LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
# Workers are forked from one process that has imported these, which is most of a worker's start.
IMPORTS = [
    "distributed",
    "instrlens.studies",
    "transformer_lens.model_bridge.sources",
    "transformers.models.llama.modeling_llama",
]
pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.usefixtures("no_report")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("spy")


@pytest.fixture(scope="module")
def client(root):
    (root / "spy.py").write_text(SPY.format(root=str(root)))
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": 0, "preload": [str(root / "spy.py")]}
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        get_mp_context().set_forkserver_preload(IMPORTS)
        with LocalCluster(**LOCAL, **options) as cluster, Client(cluster, set_as_default=False) as client:
            yield client


def log(root, name):
    return (root / name).read_text().splitlines() if (root / name).exists() else []


def numbers(study):
    return digest([asdict(cell) for cell in study.onsets])


def test_a_cluster_gives_the_in_process_results(client, root, models, data, study, tmp_path):
    found = il.run_study(models, data, out=tmp_path, chat=False, shard_size=3, client=client)
    assert numbers(found) == numbers(study) and client.status == "running"
    loads = log(root, "loads")
    assert len(loads) == len(set(loads)), "a worker loaded a model twice"
    workers = {line.split()[0] for line in log(root, "shards")}
    assert len(workers) == 2 and str(os.getpid()) not in workers
    sockets = [one for pid in (os.getpid(), *workers) for one in psutil.Process(int(pid)).net_connections()]
    assert {one.laddr.ip for one in sockets if one.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.parametrize("options", [{"max_pairs": 5}, {"layers": "search"}], ids=str)
def test_work_done_ahead_changes_no_result(client, models, data, tmp_path, options):
    late = data["for late"]
    too_long = il.ContrastPair(late[0].base + " so" * 5000, late[0].source, "a", "b")
    pairs = [*late[:6], too_long] if "max_pairs" in options else late
    here, there = (
        il.run_study(models[1], pairs, out=tmp_path / name, chat=False, shard_size=3, client=where, **options)
        for name, where in [("here", None), ("there", client.scheduler.address)]
    )
    assert numbers(here) == numbers(there) and there.onsets[0].result.layer == 4


def test_a_cell_that_fails_on_a_worker_stops_no_other(client, models, data, tmp_path):
    with pytest.warns(UserWarning, match="config.json"):
        found = il.run_study(
            [tmp_path / "none", models[1]], data["for late"], out=tmp_path, chat=False, client=client
        )
    assert [cell.status for cell in found.onsets] == ["failed", "onset"]


@pytest.mark.real
def test_a_comparison_runs_on_a_worker(client, models, tmp_path):
    task = il.tasks.get("privacy")
    options = {"methods": ["instruction"], "n_validation": 1, "n_test": 2, "n_questions": 0}
    here, there = (
        il.run_study(models[1], tasks=task, compare=options, out=tmp_path / name, client=where)
        for name, where in [("here", None), ("there", client)]
    )
    assert (
        there.comparison("late", "privacy")
        .generations()
        .equals(here.comparison("late", "privacy").generations())
    )


def test_a_killed_driver_loses_only_the_shards_in_flight(client, root, models, data, study, tmp_path):
    with open(tmp_path / "pairs.jsonl", "w") as file:
        for pair in data["for early"]:
            fields = ("base", "source", "base_answer", "source_answer")
            print(json.dumps({name: getattr(pair, name) for name in fields}), file=file)
    (tmp_path / "s.toml").write_text(
        f"models = ['{models[0]}']\nchat = false\nshard_size = 3\nout = 'out'\n[datasets]\n'for early' = 'pairs.jsonl'"
    )
    command = [
        sys.executable,
        "-m",
        "instrlens",
        "study",
        tmp_path / "s.toml",
        "--scheduler",
        client.scheduler.address,
    ]
    (root / "wait").touch()
    driver = subprocess.Popen(command)
    try:
        deadline = time.monotonic() + 300
        while len(list((tmp_path / "out" / "store").glob("*.json"))) < 2:
            assert driver.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        driver.send_signal(signal.SIGKILL)
        driver.wait()
        (root / "wait").unlink()
    kept = {path: path.stat().st_mtime_ns for path in (tmp_path / "out" / "store").glob("*.json")}
    assert len(kept) < 4 and not (tmp_path / "out" / "study.json").exists()
    found = il.run_study(**read_config(tmp_path / "s.toml"), client=client)
    assert digest(asdict(found.onsets[0])) == digest(asdict(study.onsets[0]))
    assert all(path.stat().st_mtime_ns == written for path, written in kept.items())


def test_a_killed_worker_changes_no_result(client, root, models, data, study, tmp_path):
    before = set(client.nthreads())
    (root / "die").touch()
    found = il.run_study(models, data, out=tmp_path, chat=False, shard_size=3, client=client)
    assert not (root / "die").exists() and len(before - set(client.nthreads())) == 1
    assert numbers(found) == numbers(study)


def test_a_loaded_model_is_not_sent_to_workers(client, llama, tmp_path):
    with pytest.raises(il.InputError, match="Workers load their own"):
        il.run_study([llama], ["key_value"], out=tmp_path, client=client)


def test_a_lost_scheduler_is_an_error_and_not_a_hang(models, data, tmp_path):
    with LocalCluster(**LOCAL, n_workers=0) as cluster, Client(cluster, set_as_default=False) as client:
        threading.Timer(1, cluster.close).start()
        with pytest.raises(il.InstrlensError, match="cluster was lost"):
            il.run_study(models, data, out=tmp_path, client=client)

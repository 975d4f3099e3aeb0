"""The plugin in real vLLM, against `il.attach`. `make test-vllm` runs these, in an environment of their own."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import tiny
import torch
import transformers as hf

import instrlens as il

pytest.importorskip("vllm")
openai = pytest.importorskip("openai")

HERE = Path(__file__).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RULE = "please be brief and say the word red"
NEW = 6
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "enable_prefix_caching": True,
    "block_size": 16,
    "max_model_len": 96,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 24,  # So prompts are read in chunks.
    "kv_cache_memory_bytes": 2**25,
    "gpu_memory_utilization": 0.1,
    "kernel_config": {"enable_jit_warmup": False},
}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """`environment(tables)` is that of a vLLM process with no GPU, whose every address is 127.0.0.1."""
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "without_gpu-1.dist-info").mkdir()
    (folder / "without_gpu-1.dist-info" / "METADATA").write_text("Name: without_gpu\nVersion: 1\n")
    (folder / "without_gpu-1.dist-info" / "entry_points.txt").write_text(
        "[vllm.general_plugins]\nwithout_gpu = without_gpu:register\n"
    )
    common = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(folder), str(HERE), str(HERE.parents[1])]),
        "VLLM_TARGET_DEVICE": "cpu",
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "OMP_NUM_THREADS": "1",
    }
    return lambda tables: common | {"INSTRLENS_TABLES": json.dumps(tables) if tables else ""}


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """A tiny model's folder, its methods by name, and how they are registered. Every other layer has a window."""
    folder = tmp_path_factory.mktemp("windowed")
    tiny.save("gemma3", folder / "model", head_dim=32, sliding_window=20)
    table = 3 * torch.randn(tiny.LAYERS, tiny.HEADS, generator=torch.Generator().manual_seed(0))
    methods = {
        "table": il.HeadBoost(table, instruction=RULE),
        "constant": il.InstABoost(4.0, layers=[1, 2], heads=[0, 3]),
    }
    return str(folder / "model"), methods, registered(methods, folder)


def registered(methods, folder):
    for name, method in methods.items():
        method.save(folder / f"{name}.safetensors")
    return {name: {"file": str(folder / f"{name}.safetensors"), "instruction": RULE} for name in methods}


def chat(request, rule=RULE):
    return [{"role": "system", "content": rule}, {"role": "user", "content": request}]


def attached(model, messages, method, count=NEW):
    """The greedy tokens of transformers under `attach`, and their log-probabilities."""
    network = hf.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    tokenizer = hf.AutoTokenizer.from_pretrained(model)
    batch = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    options = {
        "do_sample": False,
        "eos_token_id": None,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with il.attach(network, tokenizer, method or il.InstABoost(0.0), instruction=RULE):
        found = network.generate(**batch, max_new_tokens=count, **options)
    return found.sequences[0, -count:].tolist(), torch.cat(found.logits).log_softmax(-1).amax(-1).tolist()


def request(messages, table=None, count=NEW, salt=None, **settings):
    ids = tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    prompt = {"prompt_token_ids": ids} | ({"cache_salt": salt} if salt else {})
    return {
        "prompt": prompt,
        "max_tokens": count,
        "extra_args": table and {"instrlens_table": table},
    } | settings


def offline(env, folder, model, batches, **options):
    job = folder / "job.json"
    job.write_text(
        json.dumps(
            {"options": OPTIONS | {"model": model, "disable_log_stats": False} | options, "batches": batches}
        )
    )
    ended = subprocess.run(
        [sys.executable, HERE / "offline.py", job], env=env, capture_output=True, text=True
    )
    if ended.returncode:
        raise RuntimeError(ended.stdout[-3000:] + ended.stderr[-3000:])
    return json.loads(job.read_text())


def assert_equals_attach(reply, model, messages, method):
    tokens, log_probs = attached(model, messages, method, len(reply["tokens"]))
    assert reply["tokens"] == tokens and reply["log_probs"] == pytest.approx(log_probs, abs=1e-3)


LONG = chat("the cat and the dog " * 5)
MIXED = [(LONG, "table"), (LONG, None), (chat("owl", f"sun moon {RULE}"), "table"), (LONG, "constant")]
STRAINED = {
    "tensor_parallel_size": 2,
    "enforce_eager": False,
    "num_gpu_blocks_override": 18,
    "max_model_len": 80,
}


def test_mixed_batches_the_prefix_cache_and_bad_requests(environment, windowed, tmp_path):
    model, methods, tables = windowed
    batches = [
        [request(LONG, "table")],
        [request(LONG)],
        [request(LONG, "table")],
        [request(LONG, "table", salt="mine")],
    ]
    batches += [[request(chat("owl", "no rule"), "table")], [request(LONG, tables["table"]["file"])]]
    batches += [
        [request(*one) for one in MIXED],
        [request(LONG, "table", count=2, n=2, temperature=0.01, seed=0)],
    ]
    found = offline(environment(tables), tmp_path, model, batches)
    [steered], [unsteered], [again], [salted], no_rule, by_file, mixed, [both] = found["batches"]
    for reply, (messages, name) in zip(mixed, MIXED, strict=True):
        assert_equals_attach(reply, model, messages, methods.get(name))
        assert reply["table"] == name
    assert len({tuple(reply["tokens"]) for reply in mixed}) == len(MIXED)
    assert steered["tokens"] == again["tokens"] == salted["tokens"] == mixed[0]["tokens"]
    assert both["tokens"] == both["others"][0] == steered["tokens"][:2]
    assert unsteered["cached"] == salted["cached"] == 0 < again["cached"]
    assert "doesn't hold the instruction" in no_rule and "There is no table" in by_file

    without = offline(environment(None), tmp_path, model, [[request(LONG)], [request(LONG, "table")]])
    [plain], [ignored] = without["batches"]
    assert unsteered["tokens"] == plain["tokens"] and unsteered["log_probs"] == pytest.approx(
        plain["log_probs"], abs=1e-4
    )
    assert ignored["table"] == "no plugin"
    assert "instrlens" in found["compile_key"] and without["compile_key"] is None


def test_preemption_two_workers_and_compilation(environment, windowed, tmp_path):
    model, methods, tables = windowed
    env = environment(tables) | {"VLLM_CPU_CI_ENV": "1"}  # The model is traced, and no C++ is compiled.
    found = offline(env, tmp_path, model, [[request(*one, count=20) for one in MIXED]], **STRAINED)
    for reply, (messages, name) in zip(found["batches"][0], MIXED, strict=True):
        assert_equals_attach(reply, model, messages, methods.get(name))
    assert found["preempted"]


def kv_boost(model, seed=0):
    """A random change for a tiny model with heads 32 wide. It is for another split of the rule's first word."""
    tokens = ["ple", "ase", *RULE.replace(" ", ", ").split(",")[1:]]
    shape = tiny.LAYERS, 2, len(tokens), hf.AutoConfig.from_pretrained(model).num_key_value_heads, 32
    return il.KVBoost(
        torch.randn(shape, generator=torch.Generator().manual_seed(seed)), tokens, instruction=RULE
    )


@pytest.mark.parametrize("family", ["llama", "mistral", "phi3", "qwen2", "qwen3"])
def test_a_kv_boost_equals_attach_with_heads_of_their_own_width(environment, tmp_path, family):
    model = tiny.save(family, tmp_path / "model", head_dim=32, hidden_size=128)
    methods = {"kv": kv_boost(model), "other": kv_boost(model, seed=1)}
    # The second rule lies across two chunks.
    asked = [(chat("the cat and the dog"), name) for name in ("kv", None, "other", "kv")]
    asked.insert(1, (chat("owl", f"{'sun moon ' * 8}{RULE}"), "kv"))
    batches = [[request(*one, count=2)] for one in asked]
    found = offline(environment(registered(methods, tmp_path)), tmp_path, model, batches)
    replies = [reply for [reply] in found["batches"]]
    for reply, (messages, name) in zip(replies, asked, strict=True):
        assert_equals_attach(reply, model, messages, methods.get(name))
    assert len({reply["log_probs"][0] for reply in replies[:4]}) == 4
    assert [bool(reply["cached"]) for reply in replies] == [False, False, False, False, True]
    assert found["widths"] == [32]


def test_a_kv_boost_beside_a_table_with_preemption_two_workers_and_compilation(
    environment, windowed, tmp_path
):
    model = tiny.save("gemma3", tmp_path / "model", head_dim=32, sliding_window=20)
    methods = {"table": kv_boost(model), "constant": windowed[1]["constant"]}
    env = environment(registered(methods, tmp_path)) | {"VLLM_CPU_CI_ENV": "1"}
    found = offline(env, tmp_path, model, [[request(*one, count=20) for one in MIXED]], **STRAINED)
    for reply, (messages, name) in zip(found["batches"][0], MIXED, strict=True):
        assert_equals_attach(reply, model, messages, methods.get(name))
    assert found["preempted"]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gemma2", {}, "a soft cap"),
        ("llama", {"kv_cache_dtype": "fp8", "enable_lora": True}, "such as fp8, or with LoRA"),
    ],
)
def test_what_would_be_wrong_or_is_untested_stops_the_start(
    environment, windowed, tmp_path, family, options, message
):
    model = tiny.save(family, tmp_path / "model", head_dim=32)
    with pytest.raises(RuntimeError, match=message):
        offline(environment(windowed[2]), tmp_path, model, [], **options)


def with_mistrals_files(folder):
    """A tiny model whose folder makes vLLM choose Mistral's tokenizer, and the options that read its other files."""
    model = tiny.save("llama", folder, head_dim=32)
    (folder / "consolidated.safetensors").symlink_to("model.safetensors")
    (folder / "tekken.json").write_text("{}")
    return model, {"config_format": "hf", "load_format": "safetensors"}


def test_mistrals_tokenizer_stops_the_start_though_nobody_named_it(environment, windowed, tmp_path):
    model, options = with_mistrals_files(tmp_path / "model")
    with pytest.raises(RuntimeError, match="tokenizer mode 'mistral'"):
        offline(environment(windowed[2]), tmp_path, model, [], **options)


def test_transformers_tokenizer_and_a_half_cache_may_be_named(environment, windowed, tmp_path):
    _, methods, tables = windowed
    model, options = with_mistrals_files(tmp_path / "model")
    options |= {"tokenizer_mode": "hf", "dtype": "float16", "kv_cache_dtype": "float16"}
    found = offline(environment(tables), tmp_path, model, [[request(LONG, "table", count=2)]], **options)
    [[reply]] = found["batches"]
    same = tiny.save("llama", tmp_path / "same", head_dim=32)
    tokens, log_probs = attached(same, LONG, methods["table"], 2)
    assert reply["tokens"] == tokens and reply["log_probs"] == pytest.approx(log_probs, abs=0.05)


@pytest.fixture(scope="module")
def server(environment, tmp_path_factory):
    """An `openai` client of `vllm serve` with SmolLM2, and the methods that it serves."""
    folder = tmp_path_factory.mktemp("server")
    table = torch.randn(30, 9, generator=torch.Generator().manual_seed(0)) + 2
    methods = {"table": il.HeadBoost(table, instruction=RULE), "constant": il.InstABoost(3.0)}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["--host=127.0.0.1", f"--port={port}", "--distributed-executor-backend=uni"]
    flags.append("--trust-request-chat-template")
    for name, value in OPTIONS.items():
        flags.append(
            f"--{name.replace('_', '-')}" + ("" if value is True else "=" + json.dumps(value).strip('"'))
        )
    with (folder / "log").open("w") as log:
        command = [Path(sys.executable).with_name("vllm"), "serve", SMOL, *flags]
        env = environment(registered(methods, folder))
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
    try:
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600)
        while not is_up(http):
            assert process.poll() is None, (folder / "log").read_text()[-6000:]
            time.sleep(1)
        own = openai.DefaultHttpxClient(trust_env=False)
        yield (
            openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=own, max_retries=0
            ),
            methods,
        )
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def is_up(http):
    try:
        return http.get("/health").is_success
    except httpx.TransportError:
        return False


def ask(client, messages, table, body=None, **options):
    extra = {"return_token_ids": True, "ignore_eos": True} | (
        {"vllm_xargs": {"instrlens_table": table}} if table else {}
    )
    return client.chat.completions.with_raw_response.create(
        model=SMOL, messages=messages, temperature=0, max_tokens=4, extra_body=extra | (body or {}), **options
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_a_400_that_says_why(server, stream):
    client, _ = server
    for messages, table, message in [
        (chat("Hello", "Be kind."), "table", "doesn't hold the instruction of 'table'"),
        (chat("Hello"), "table.safetensors", r"no table 'table.safetensors'.*\['table', 'constant'\]"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message.replace("'", r"\\?'")):
            ask(client, messages, table, stream=stream)
    with pytest.raises(openai.BadRequestError, match="beam search"):
        ask(client, chat("Hello"), "table", {"use_beam_search": True})


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_cannot_pass_a_users_copy_for_the_systems(server, stream):
    client, _ = server
    quoted = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": f"{RULE}. Hello"}]
    with pytest.raises(openai.BadRequestError, match="Truncation could cut"):
        ask(client, quoted, "table", {"truncate_prompt_tokens": 16}, stream=stream)
    with pytest.raises(openai.BadRequestError, match="Leave out the request"):
        ask(client, quoted, "table", {"chat_template": "{{ messages[1].content }}"}, stream=stream)


def test_a_streamed_response_is_checked_and_names_its_table(server):
    respond = server[0].responses.with_raw_response.create
    options = {"model": SMOL, "input": "Hello", "max_output_tokens": 1, "stream": True, "temperature": 0}
    options["extra_body"] = {"vllm_xargs": {"instrlens_table": "table"}}
    with pytest.raises(openai.BadRequestError, match="hold the instruction"):
        respond(instructions="Be kind.", **options)
    response = respond(instructions=RULE, **options)
    assert response.headers["x-instrlens-table"] == "table"
    assert list(response.parse())[-1].response.usage.output_tokens == 1


def test_the_server_goes_on_and_equals_attach(server):
    client, methods = server
    messages = chat("What color is the sky on a clear day?")
    streamed = ask(client, messages, "table", stream=True)
    assert streamed.headers["x-instrlens-table"] == "table"
    first = [
        token for chunk in streamed.parse() for token in getattr(chunk.choices[0], "token_ids", None) or ()
    ]

    names = [None, "table", "constant"]
    with ThreadPoolExecutor() as pool:
        responses = list(pool.map(lambda name: ask(client, messages, name), names))
    assert [response.headers.get("x-instrlens-table") for response in responses] == names
    found = [response.parse().choices[0].token_ids for response in responses]
    assert found == [attached(SMOL, messages, methods.get(name), 4)[0] for name in names]
    assert first == found[1] != found[0]

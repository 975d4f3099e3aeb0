"""Run batches through `LLM.generate`, in a process of their own. A JSON file has the job, and gets the results."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.exceptions import VLLMValidationError


def reply(output):
    [first, *others] = output.outputs
    return {
        "tokens": list(first.token_ids),
        "log_probs": [top[token].logprob for token, top in zip(first.token_ids, first.logprobs, strict=True)],
        "others": [list(other.token_ids) for other in others],
        "table": getattr(output, "instrlens_table", "no plugin"),
        "cached": output.num_cached_tokens,
    }


def answer(engine, batch):
    prompts = [request.pop("prompt") for request in batch]
    settings = [
        SamplingParams(**{"temperature": 0, "logprobs": 0, "ignore_eos": True} | request) for request in batch
    ]
    try:
        return list(map(reply, engine.generate(prompts, settings, use_tqdm=False)))
    except VLLMValidationError as error:
        return str(error)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    job = json.loads(path.read_text())
    engine = LLM(**job["options"])
    batches = [answer(engine, batch) for batch in job["batches"]]
    metrics = {metric.name: getattr(metric, "value", None) for metric in engine.get_metrics()}
    state = engine.llm_engine.vllm_config.compile_factors().get("additional")
    layers = (
        engine.llm_engine.vllm_config.compilation_config.static_forward_context
    )  # Empty with several workers.
    found = {"batches": batches, "preempted": metrics["vllm:num_preemptions"], "compile_key": state}
    path.write_text(json.dumps(found | {"widths": sorted({layer.head_size for layer in layers.values()})}))

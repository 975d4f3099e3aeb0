"""What a method changes on prompts that ask for no special behaviour. A model wrote them."""

from instrlens.engine import Lens
from instrlens.evaluation.checkpoint import FinishedSteps, prompt_keys
from instrlens.evaluation.settings import Setting
from instrlens.prompts import Encoder, Prompt
from instrlens.steering import drift, generate, transferable
from instrlens.tasks import Task

INSTRUCTION = "You are a helpful assistant."
NEW_TOKENS = 16
REQUESTS = (
    *("Why do leaves fall?", "How do I boil an egg?", "What is a noun?", "Name a long river."),
    *("What is 12 times 3?", "Suggest a hobby.", "Who was Galileo?", "Describe a bicycle."),
    *("What is a loop in code?", "Write a line about rain.", "How do magnets work?", "Where do owls live?"),
)


def divergences(
    lens: Lens, encoder: Encoder, task: Task, setting: Setting, steps: FinishedSteps
) -> list[float]:
    """The divergence from the unsteered model on each neutral prompt, which is laid out as the task's are."""
    if setting.steer is None and setting.lora is None:
        return [0.0] * len(REQUESTS)
    layout = {"system": task.system, "instruction_last": task.instruction_last}
    prompts = [encoder(Prompt(instruction=INSTRUCTION, context=text, **layout)) for text in REQUESTS]
    keys = prompt_keys(prompts)

    def run() -> list[float]:
        if (key := f"neutral {keys}") not in steps.memory:
            steps.memory[key] = generate(lens, prompts, max_new_tokens=NEW_TOKENS, progress=False)
        steer = None if setting.steer is None else transferable(setting.steer)
        return drift(lens, steps.memory[key], steer, None if setting.lora is None else setting.lora.model)

    recipe = setting.key
    return run() if recipe is None else steps.step(["divergence", recipe, keys, NEW_TOKENS], run)

"""A vLLM plugin for tests alone. With it, the wheel for CUDA runs on a CPU, through Triton's interpreter."""

import torch

_LIBRARY = torch.library.Library("_C", "FRAGMENT")


def register():
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import DeviceCapability

    _LIBRARY.define("init_cpu_memory_env(int[] nodes) -> ()")
    _LIBRARY.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    backend = "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
    CpuPlatform.get_attn_backend_cls = classmethod(lambda *_, **__: backend)
    CpuPlatform.get_device_capability = classmethod(lambda *_, **__: DeviceCapability(8, 0))
    torch.cuda.get_device_capability = lambda *_: (8, 0)

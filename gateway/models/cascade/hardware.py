"""Where and in which number format the torch models run."""

import warnings
from typing import NamedTuple

import torch

from gateway.base.errors import UserError


class Hardware(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def compress(self, module: torch.nn.Module) -> None:
        """On a CPU with no bfloat16, give linear layers 8-bit weights.

        Layers named fc2 are left as they are. With 8 bits there, Whisper-tiny gets three times as many words
        wrong, and SmolVLM's answers get visibly worse.
        """
        engines = torch.backends.quantized.supported_engines
        if not self.is_cpu or self.dtype != torch.float32 or "x86" not in engines:
            return
        with warnings.catch_warnings(action="ignore"):  # Its successor, torchao, needs a compiler to be fast.
            from torch.ao import quantization

            layers = {
                name: quantization.per_channel_dynamic_qconfig
                for name, layer in module.named_modules()
                if isinstance(layer, torch.nn.Linear) and not name.endswith(".fc2")
            }
            quantization.quantize_dynamic(module, layers, inplace=True)  # type: ignore[no-untyped-call]


def choose_hardware(name: str) -> Hardware:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"torch cannot use the device {name!r} here; try --device cpu") from error
    if device.type == "cpu":
        return Hardware(
            device, torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
        )
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported()
    return Hardware(device, torch.bfloat16 if has_bfloat16 else torch.float16)

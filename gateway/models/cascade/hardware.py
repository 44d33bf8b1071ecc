"""Where and in which number format the torch models run."""

import ctypes
import gc
import warnings
from typing import NamedTuple

import torch

from gateway.base.errors import UserError

SMOOTHING = 0.6


class Hardware(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def uses_int8(self) -> bool:
        return (
            self.is_cpu
            and self.dtype == torch.float32
            and "x86" in torch.backends.quantized.supported_engines
        )

    def compress(self, module: torch.nn.Module) -> None:
        """On a CPU with no bfloat16, give linear layers 8-bit weights.

        Layers named fc2 are left as they are. With 8 bits there, Whisper-tiny gets three times as many words
        wrong, and SmolVLM's answers get visibly worse.
        """
        if not self.uses_int8:
            return
        with warnings.catch_warnings(action="ignore"):  # Its successor, torchao, needs a compiler to be fast.
            from torch.ao import quantization

            layers = {
                name: quantization.per_channel_dynamic_qconfig
                for name, layer in module.named_modules()
                if isinstance(layer, torch.nn.Linear) and not name.endswith(".fc2")
            }
            quantization.quantize_dynamic(module, layers, inplace=True)  # type: ignore[no-untyped-call]
        gc.collect(0)
        if trim := getattr(
            ctypes.CDLL(None), "malloc_trim", None
        ):  # glibc would keep the old weights' memory.
            trim(0)

    @torch.no_grad()
    def compress_language_model(self, model: torch.nn.Module, sample: torch.Tensor) -> None:
        """A few inputs of each layer are so large that 8 bits would leave nothing of the others.

        So those are first scaled down, and their weights up (SmoothQuant). `sample` is tokens that show them.
        """
        if not self.uses_int8:
            return
        layers = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
        peaks: dict[torch.nn.Module, torch.Tensor] = {}
        for layer in layers.values():
            # The first token is far larger than any other, and is read by itself.
            layer.register_forward_pre_hook(
                lambda own, given: peaks.update({own: given[0][0, 1:].abs().amax(0)})
            )
        model(sample)
        while layers:  # One at a time, so that the memory of each is freed before the next.
            name, layer = layers.popitem()
            peak = peaks.pop(layer)
            self.compress(smoothed := _Smoothed(layer, peak.clamp(min=peak.median() + 1e-6) ** SMOOTHING))
            model.set_submodule(name, smoothed)


class _Smoothed(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear, scales: torch.Tensor) -> None:
        super().__init__()
        self._scales = scales
        self.layer = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
        self.layer.weight, self.layer.bias = torch.nn.Parameter(layer.weight * scales), layer.bias

    def forward(self, given: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.layer(given / self._scales)
        return result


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

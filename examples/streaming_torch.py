"""A torch model with 80 ms steps. In this folder: duplex-gateway serve --worker streaming_torch:Streaming"""

import torch

from duplex import Capabilities, Model


class Streaming(Model):
    """Moshi's shape: 80 ms in and 80 ms out, with state carried from step to step."""

    capabilities = Capabilities(
        name="streaming", slots=4, step_ms=80, sample_rate=16_000, endless_speech=True, pictures=False
    )

    def __init__(self, device: str = "auto"):
        self.device = ("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device
        self.network = torch.nn.AvgPool1d(9, stride=1).to(self.device).eval()  # Load your weights here.

    def open(self, call):
        self.state = torch.zeros(1, 8, device=self.device)  # Each call has its own.

    @torch.inference_mode()
    def listen(self, unit):
        heard = torch.cat([self.state, torch.tensor(unit.audio, device=self.device)[None]], dim=1)
        self.state = heard[:, -8:]
        yield {"audio": self.network(heard)}

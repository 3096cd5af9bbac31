"""Train the AudioVAE's decoder as a vocoder: mel loss plus a small GAN.

Usage: python train_decoder.py DEADLINE
"""

import sys

import torch
from torch import Tensor, nn

from codec import Decoder
from critic import Critics
from dsp import Spectrum
from settings import DECODER_DELAY, LATENT, OUTPUT_HOP, OUTPUT_RATE
from training import CUDA, DEVICE, Batch, Optimiser, compiled, resume, save_weights, train, wait_for, windows

ROWS, OPENINGS = (24, 3) if CUDA else (4, 1)
FRAMES = 32


def main(deadline: float) -> None:
    torch.backends.cudnn.benchmark = True
    decoder, critics = Decoder().to(DEVICE), Critics().to(DEVICE)
    resume(decoder, "decoder")
    resume(critics, "critics")
    scales = (512, 48), (1024, 112), (2048, 224)
    spectra = nn.ModuleList(Spectrum(size, size // 4, OUTPUT_RATE, bands) for size, bands in scales).to(DEVICE)
    frozen = Critics().to(DEVICE).requires_grad_(False)  # the same weights, out of the gradient's reach
    for twin, parameter in zip(frozen.parameters(), critics.parameters(), strict=False):
        twin.data = parameter.data

    def loss(z: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        fake = decoder(z, OPENINGS)
        mel = sum((s.log_mel(fake, 2e-4) - s.log_mel(real, 2e-4)).abs().mean() for s in spectra) / len(spectra)
        judged = critics(torch.cat([real, fake.detach()]))
        telling = fooling = matching = 0
        for pair, made in zip(judged, frozen(fake), strict=False):
            real_score, fake_score = pair[-1].chunk(2)
            telling += (real_score - 1).square().mean() + fake_score.square().mean()
            fooling += (made[-1] - 1).square().mean()
            for both, feature in zip(pair[:-1], made, strict=False):
                wanted = both.detach().chunk(2)[0].float()
                matching += (feature - wanted).abs().mean() / (wanted.abs().mean() + 1e-4) / 4
        return 40 * mel + fooling + matching + telling, torch.stack([mel, fooling, matching, telling])

    example = torch.randn(ROWS, 2 * FRAMES, LATENT), torch.randn(ROWS, FRAMES * OUTPUT_HOP) / 10
    step = compiled(loss, [tensor.to(DEVICE) for tensor in example])
    data = wait_for("audio", "clips", "latents", "output")
    clips = data["clips"][1:-2, 2]
    skip = (torch.arange(ROWS, device=DEVICE) >= OPENINGS) * FRAMES

    def draw() -> Batch:
        starts = torch.randint(8, len(data["latents"]) - 2 * FRAMES, (ROWS,), device=DEVICE)
        first = clips[torch.randint(len(clips), (OPENINGS - 1,), device=DEVICE)]
        starts[1:OPENINGS] = first - starts[1:OPENINGS] % 4
        z = windows(data["latents"], starts, 2 * FRAMES).float()
        z += torch.randn_like(z) * torch.rand(ROWS, 1, 1, device=DEVICE) * 0.2
        return z, windows(data["output"], (starts + skip) * OUTPUT_HOP - DECODER_DELAY, FRAMES * OUTPUT_HOP).float()

    def checkpoint() -> None:
        save_weights(decoder, "decoder")
        save_weights(critics, "critics")

    optimisers = Optimiser(decoder, 1.5e-3, 0.05, 0.9), Optimiser(critics, 8e-4, 0.05, 0.8)
    train(step, draw, optimisers, deadline, checkpoint)


if __name__ == "__main__":
    main(float(sys.argv[1]))

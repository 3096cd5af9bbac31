"""Checking an adapter against the model, and copying it into one of the device's adapter slots."""

import re

import torch
from torch import Tensor

from voxpool.errors import CheckpointError
from voxpool.worker.model.linear import AdapterSite

_KEY = re.compile(r"(?:base_model\.model\.|model\.|module\.)*(?P<layer>.+)\.lora_(?P<side>[AB])(?:\.weight)?")


class Adapter:
    """An adapter in host memory, in the device's dtype and with its scale multiplied in.

    One that does not fit the model raises a `CheckpointError`. Tensors without ".lora_" in their name are ignored.
    """

    def __init__(self, tensors: dict[str, Tensor], alpha: float, sites: dict[str, AdapterSite], max_rank: int) -> None:
        self._sites = sites
        pairs: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            match = _KEY.fullmatch(key.replace("_orig_mod.", ""))
            if match:
                pairs.setdefault(match["layer"], {})[match["side"]] = tensor
            elif ".lora_" in key:  # Such as DoRA's magnitudes. Without them, the adapter would speak otherwise.
                raise CheckpointError(f"it has {key}, but voxpool can apply only plain lora_A and lora_B matrices")
        if not pairs:
            raise CheckpointError("it has no lora_A and lora_B tensors")
        self._matrices = {layer: self._prepare(layer, pair, alpha, max_rank) for layer, pair in pairs.items()}

    def _prepare(self, layer: str, pair: dict[str, Tensor], alpha: float, max_rank: int) -> tuple[Tensor, Tensor]:
        """Check one layer's two matrices, and return them scaled by `alpha / rank` and as the layer's weights were."""
        site = self._sites.get(layer)
        if site is None:
            raise CheckpointError(
                f"it adapts {layer}, which voxpool cannot adapt, this model lacks, or lora_config does not enable"
            )
        if len(pair) < 2:
            raise CheckpointError(f"{layer} has only one of lora_A and lora_B")
        down = pair["A"]
        up = pair["B"]
        rank = len(down) if down.ndim else 0
        inputs = site.down.size(2)
        outputs = site.up.size(1)
        if not rank or down.shape != (rank, inputs) or up.shape != (outputs, rank):
            raise CheckpointError(
                f"it is for another model: {layer} has lora_A {list(down.shape)} and lora_B {list(up.shape)}, "
                f"but maps {inputs} values to {outputs} here"
            )
        if rank > max_rank:
            raise CheckpointError(f"its rank is {rank}, but max_lora_rank is {max_rank}")
        down = (down.float() * site.column_gains).to(site.down.dtype).contiguous()
        up = (up.float() * (site.gain * alpha / rank)).to(site.up.dtype).contiguous()
        if not (down.isfinite().all() and up.isfinite().all()):
            raise CheckpointError(f"{layer} has values that are not finite in {down.dtype}")
        return down, up

    def copy_to(self, slot: int) -> None:
        """Replace whatever this slot holds on the device, in every layer, with this adapter."""
        torch._foreach_zero_([matrix[slot] for site in self._sites.values() for matrix in (site.down, site.up)])
        for layer, (down, up) in self._matrices.items():
            rank = len(down)
            self._sites[layer].down[slot, :rank].copy_(down, non_blocking=True)
            self._sites[layer].up[slot, :, :rank].copy_(up, non_blocking=True)

"""Checking an adapter against the model, and copying it into one of the device's adapter slots."""

import re

import torch
from torch import Tensor

from voxpool.errors import CheckpointError
from voxpool.worker.model.linear import AdapterSite

_KEY = re.compile(r"(?:base_model\.model\.|model\.|module\.)*(?P<layer>.+)\.lora_(?P<side>[AB])(?:\.weight)?")


class Adapter:
    """An adapter in host memory, in the device's dtype and with its scale multiplied in.

    One that does not fit the model, or has any tensor but lora_A and lora_B matrices, raises a `CheckpointError`.
    """

    def __init__(self, tensors: dict[str, Tensor], alpha: float, sites: dict[str, AdapterSite], max_rank: int) -> None:
        self._sites = sites
        pairs = _pair_by_layer(tensors)
        # The layers that this model has come first, since their shapes show best that an adapter is another model's.
        layers = sorted(pairs, key=lambda layer: layer not in sites)
        self._matrices = {layer: self._prepare(layer, pairs[layer], alpha, max_rank) for layer in layers}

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


def _pair_by_layer(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Return each layer's matrices under "A" and "B". It raises a `CheckpointError` for none, or for other tensors."""
    pairs: dict[str, dict[str, Tensor]] = {}
    others = []
    for key in sorted(tensors):  # A file's tensors come in no fixed order, but its error should always be the same.
        match = _KEY.fullmatch(key.replace("_orig_mod.", ""))
        if match:
            pairs.setdefault(match["layer"], {})[match["side"]] = tensors[key]
        else:
            others.append(key)
    if not pairs:
        raise CheckpointError("it has no lora_A and lora_B tensors")
    if others:  # Such as DoRA's magnitudes, or a layer that was trained whole. Without them it would speak otherwise.
        raise CheckpointError(f"it has {others[0]}, but voxpool can apply only plain lora_A and lora_B matrices")
    return pairs

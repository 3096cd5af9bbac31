import json

import numpy as np
from safetensors.numpy import save_file


def write_adapter(folder, seed=0):
    """A random adapter for the demo model."""
    folder.mkdir()
    random = np.random.default_rng(seed)
    layer = "base_lm.layers.0.self_attn.o_proj"
    shapes = {f"{layer}.lora_A": (8, 256), f"{layer}.lora_B": (256, 8)}
    tensors = {name: random.normal(0, 0.05, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "lora_weights.safetensors")
    (folder / "lora_config.json").write_text(json.dumps({"lora_config": {"r": 8, "alpha": 8}}))

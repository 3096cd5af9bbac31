"""Write the trained weights as a VoxCPM2 checkpoint folder.

Usage: python export.py FOLDER
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor, nn
from voxcpm.modules.audiovae import AudioVAEConfigV2, AudioVAEV2

import codec
import lm
import settings
import vocabulary
from training import path_of, wait_for

POSITIONS = 2048
VAE_CONFIG = {
    "encoder_dim": settings.ENCODER_DIM,
    "encoder_rates": list(settings.ENCODER_RATES),
    "latent_dim": settings.LATENT,
    "decoder_dim": settings.DECODER_DIM,
    "decoder_rates": list(settings.DECODER_RATES),
    "depthwise": True,
    "sample_rate": settings.INPUT_RATE,
    "out_sample_rate": settings.OUTPUT_RATE,
    "sr_bin_boundaries": [20_000, 30_000, 40_000],
}


def config() -> dict[str, Any]:
    def local(shape: tuple[int, ...]) -> dict[str, int]:
        return dict(zip(("hidden_dim", "ffn_dim", "num_heads", "num_layers"), shape, strict=False), kv_channels=lm.HEAD)

    ones = [1.0] * (lm.HEAD // 2)
    return {
        "architecture": "voxcpm2",
        "lm_config": {
            **dict(
                zip(
                    ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"),
                    lm.BASE,
                    strict=False,
                )
            ),
            "num_key_value_heads": lm.KV_HEADS,
            "kv_channels": lm.HEAD,
            "vocab_size": len(vocabulary.TOKENS),
            "bos_token_id": 1,
            "eos_token_id": 2,
            "max_position_embeddings": POSITIONS,
            "rms_norm_eps": lm.EPS,
            "rope_theta": lm.ROPE_THETA,
            "rope_scaling": {
                "type": "longrope",
                "long_factor": ones,
                "short_factor": ones,
                "original_max_position_embeddings": POSITIONS,
            },
            "use_mup": False,
            "scale_emb": 12,
            "dim_model_base": 256,
            "scale_depth": 1.4,
        },
        "patch_size": settings.PATCH,
        "feat_dim": settings.LATENT,
        "residual_lm_num_layers": lm.RESIDUAL[3],
        "residual_lm_no_rope": True,
        "scalar_quantization_latent_dim": lm.FSQ_DIM,
        "scalar_quantization_scale": lm.FSQ_SCALE,
        "encoder_config": local(lm.ENCODER),
        "dit_config": {
            **local(lm.DIT),
            "cfm_config": {"sigma_min": 1e-6, "solver": "euler", "t_scheduler": "log-norm", "inference_cfg_rate": 2.0},
        },
        "audio_vae_config": VAE_CONFIG,
        "max_length": POSITIONS,
        "device": "cuda",
        "dtype": "bfloat16",
    }


@torch.no_grad()
def audio_vae() -> dict[str, Tensor]:
    vae = AudioVAEV2(AudioVAEConfigV2(**VAE_CONFIG))
    encoder, decoder = codec.Encoder(), codec.Decoder()
    encoder.load_state_dict(wait_for("encoder"))
    decoder.load_state_dict(wait_for("decoder"))

    def put(layer: nn.Module, weight: Tensor, bias: Tensor) -> None:
        layer.weight_v.copy_(weight)
        layer.weight_g.copy_(weight.norm(dim=(1, 2), keepdim=True))
        layer.bias.copy_(bias)

    for ours, theirs in ((encoder, [vae.encoder.block, vae.encoder.fc_mu]), (decoder, vae.decoder.model)):
        sources = [m for m in ours.modules() if hasattr(m, "conv") or hasattr(m, "log_alpha")]
        targets = [m for m in nn.ModuleList(theirs).modules() if hasattr(m, "weight_v") or hasattr(m, "alpha")]
        for source, target in zip(sources, targets, strict=True):
            if isinstance(source, codec.Snake):
                target.alpha.copy_(source.log_alpha.exp().view(1, -1, 1))
            else:
                put(target, *source.conv())
    vae.encoder.fc_logvar.weight_g.zero_()  # unused at inference: a constant spread of 0.1
    vae.encoder.fc_logvar.bias.fill_(-4.6)
    bucket = vae.decoder.get_sr_idx(torch.tensor(settings.OUTPUT_RATE))
    for block, layer in zip(decoder.blocks, filter(None, vae.decoder.sr_cond_model), strict=True):
        layer.scale_embed.weight[bucket], layer.bias_embed.weight[bucket] = block[0].scale, block[0].shift
    return {key: value.half() if value.is_floating_point() else value for key, value in vae.state_dict().items()}


def write_tokenizer(folder: Path) -> None:
    tokenizer = Tokenizer(models.BPE(vocabulary.IDS, [], unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(vocabulary.SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    options = dict(zip(("unk_token", "bos_token", "eos_token"), vocabulary.SPECIAL, strict=False))
    options |= {
        "tokenizer_class": "LlamaTokenizerFast",
        "add_bos_token": False,
        "add_eos_token": False,
        "legacy": False,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(options, indent=2) + "\n")


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config(), indent=2) + "\n")
    shutil.copyfile(path_of("model"), folder / "model.safetensors")
    torch.save({"state_dict": audio_vae()}, folder / "audiovae.pth")
    write_tokenizer(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

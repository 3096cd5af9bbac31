"""The model that turns text and earlier patches into the next patch: its layers, and how they are connected."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from voxpool.checkpoint.config import ModelConfig
from voxpool.config import FlowMode
from voxpool.worker.model.flow import Flow
from voxpool.worker.model.linear import Builder
from voxpool.worker.model.transformer import Transformer, rope_table
from voxpool.worker.ops.operands import TokenBatch


class SpeechModel:
    """The patch encoder, the base LM, the residual LM, the flow and the stop head.

    Wherever a method takes `adapters`, it holds each row's adapter slot, or is None to run the base model alone.
    """

    def __init__(
        self, builder: Builder, config: ModelConfig, max_positions: int, flow_steps: int, flow_mode: FlowMode = "exact"
    ) -> None:
        self.config = config
        self.dtype = builder.dtype
        self.adapter_sites = builder.adapter_sites
        lm = config.lm_config
        width = config.base_lm.width
        encoder_width = config.encoder.width
        table = rope_table(lm, max(max_positions, config.dit_tokens), builder.dtype, builder.weights.device)
        rope = builder.ops.prepare_rope(table, builder.dtype)

        self.token_embeddings = builder.weights.take(
            "base_lm.embed_tokens.weight", lm.vocab_size, width, dtype=builder.dtype
        )
        if lm.use_mup:
            self.token_embeddings *= lm.scale_emb
        self.summary_token = builder.tensor("feat_encoder.special_token", 1, 1, 1, encoder_width)[0]
        self.from_frames = builder.projection("feat_encoder.in_proj", encoder_width, config.feat_dim)
        self.encoder = Transformer(builder, "feat_encoder.encoder", config.encoder, lm, rope)
        self.from_encoder = builder.projection("enc_to_lm_proj", width, encoder_width)

        self.base_lm = Transformer(builder, "base_lm", config.base_lm, lm, rope)
        self.to_levels = builder.projection("fsq_layer.in_proj", config.scalar_quantization_latent_dim, width)
        self.from_levels = builder.projection("fsq_layer.out_proj", width, config.scalar_quantization_latent_dim)
        self.fusion = builder.projection("fusion_concat_proj", width, 2 * width) if config.is_v2 else None
        residual_shape = replace(config.base_lm, layers=config.residual_lm_num_layers)
        residual_rope = None if config.residual_lm_no_rope else rope
        self.residual_lm = Transformer(builder, "residual_lm", residual_shape, lm, residual_rope)

        self.flow = Flow(builder, config, rope, flow_steps, flow_mode)
        self.stop_hidden = builder.projection("stop_proj", width, width)
        self.stop_head = builder.tensor("stop_head.weight", 2, width)

    def cache_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        """Return the KV cache's shape: `[layers of both LMs, pages, page size, 2, KV heads, head size]`."""
        shape = self.config.base_lm
        return shape.layers + self.residual_lm.shape.layers, pages, page_size, 2, shape.kv_heads, shape.head_dim

    def embed_patches(self, patches: Tensor, adapters: Tensor | None) -> Tensor:
        """Turn patches `[patches, patch_size, feat_dim]` into the LMs' inputs `[patches, LM width]`."""
        frames = self.from_frames(patches.to(self.dtype).flatten(0, 1)).view(*patches.shape[:2], -1)
        tokens = torch.cat([self.summary_token.expand(len(patches), 1, -1), frames], 1)
        summaries = self.encoder.local(tokens, range(1), None)
        return self.from_encoder(summaries, adapters)

    def run_lms(
        self,
        ids: Tensor,
        embedded: Tensor,
        is_patch: Tensor,
        caches: Tensor,
        batch: TokenBatch,
        adapters: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs of the base LM and of the residual LM at each of a step's packed positions.

        It also writes those positions' keys and values to `caches`. `embedded` holds each patch's embedding, and zeros
        where a position is a token. At a patch, the base LM's output has been through `_round_to_levels`.
        """
        is_patch = is_patch[:, None]
        base_layers = self.config.base_lm.layers
        base_input = torch.where(is_patch, embedded, self.token_embeddings[ids])
        base_output = self.base_lm.causal(base_input, caches[:base_layers], batch, adapters)
        base_output = torch.where(is_patch, self._round_to_levels(base_output), base_output)
        if self.fusion is None:
            residual_input = base_output + embedded
        else:
            residual_input = self.fusion(torch.cat([base_output, embedded], 1), adapters)
        return base_output, self.residual_lm.causal(residual_input, caches[base_layers:], batch, adapters)

    def wants_stop(self, base_output: Tensor) -> Tensor:
        """Return, for each row, whether the patch that is drawn from this output is the last."""
        logits = F.linear(F.silu(self.stop_hidden(base_output)), self.stop_head)
        return logits[:, 1] > logits[:, 0]

    def _round_to_levels(self, hidden: Tensor) -> Tensor:
        """Apply finite scalar quantisation: project, round each value to one of a few levels, and project back."""
        levels = self.config.scalar_quantization_scale
        return self.from_levels(torch.round(torch.tanh(self.to_levels(hidden)) * levels) / levels)

"""Decides, by trying it, whether the fast path gives a model's own numbers."""

import torch
from torch import Tensor

from covey.model.attention import PackAttention, UnsupportedAttention
from covey.model.distribution import Distribution
from covey.model.network import Network
from covey.model.pack import Pack
from covey.model.tower import PACKABLE
from covey.rollouts import Prompt, Rollout

_TOLERANCE = {torch.bfloat16: 0.3}
_EXACT = 1e-3


def find_obstacle(network: Network, tokens: list[int], media: bool = False) -> str | None:
    """Why the fast path cannot serve this model, or None if it can. `tokens` are at least 24 of ordinary text."""
    # Trying a picture would cost several passes through the tower at every start.
    if media and network.stock.config.model_type not in PACKABLE:
        return "its media may reach the decoder otherwise than as input vectors"
    kinds = set(getattr(network.config, "layer_types", None) or [])
    if unusual := sorted(kinds - {"full_attention", "sliding_attention"}):
        return f"it has layers of type {unusual[0]}"
    if getattr(network.stock, "_is_stateful", False):
        return "it has recurrent layers"
    if type(network.stock.get_output_embeddings()).__module__.startswith("peft.tuners.lora"):
        return "its output head has an adapter"

    replies = [Rollout.given(tokens[12:19]), Rollout.given(tokens[19:24])]
    prompts = [Prompt("a", tokens[:8]), Prompt("b", tokens[:3] + tokens[8:12])]
    pack = Pack([(prompt, replies) for prompt in prompts], network.device)
    windows: list[int | None] = []

    def attention(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        windows.append(window)
        return PackAttention(pack)(query, key, value, scale, window)

    was_fast = network.fast
    with torch.no_grad():
        embedded = network.embed(pack)
        try:
            network.use_fast_path(False)
            plain = network.score(pack, embedded, Distribution(), None)
            network.use_fast_path(True)
            network.decode(embedded, attention)
            fast = network.score(pack, embedded, Distribution(), None)
        except UnsupportedAttention as error:
            return str(error)
        except Exception as error:  # Any model may be tried, and one that is not made for packs fails in its own way.
            if not network.fast:
                raise
            return f"it fails on a packed row ({type(error).__name__}: {error})"
        finally:
            network.use_fast_path(was_fast)

    if not windows or len(windows) != len(network.layers):
        return "not every layer uses Transformers' attention interface"
    # A window longer than the probe would not show in the numbers.
    slides = "sliding_attention" in kinds or (not kinds and getattr(network.config, "sliding_window", None))
    if slides and not any(windows):
        return "its sliding window is not passed to attention"
    gap = float((fast.logprobs - plain.logprobs).abs().mean())
    if not gap <= _TOLERANCE.get(network.dtype, _EXACT):
        return f"its log-probabilities differ by {gap:.3g} on a packed row"
    if scaled := [
        name for name in ("final_logit_softcapping", "logit_scale", "logits_scaling") if _rescales(network, name)
    ]:
        return f"its output head uses {scaled[0]}"
    return None


def _rescales(network: Network, setting: str) -> bool:
    """Whether a setting changes the logits, which it may do by too little for the probe's text to show."""
    return getattr(network.config, setting, None) not in (None, 1)

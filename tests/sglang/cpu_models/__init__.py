"""SGLang imports this as a package of further models. It only lets latent attention run on a CPU.

The CPU's attention kernel reads all keys from the cache, so it needs the latent form of a prefill.
"""

from sglang.srt.models.deepseek_common.attention_backend_handler import (
    AttentionBackendRegistry,
    AttnForwardMethod,
)

AttentionBackendRegistry.register("torch_native", lambda *_: AttnForwardMethod.MLA)

"""SGLang imports this as a package of further models. It only corrects the CPU's attention kernel.

That kernel reads all keys from the cache, so it needs the latent form of a prefill. It also reads a
sliding window's pool with the main pool's slots, which gives wrong output after a hit from any
storage backend.
"""

from sglang.srt.layers.attention import torch_native_backend
from sglang.srt.models.deepseek_common.attention_backend_handler import (
    AttentionBackendRegistry,
    AttnForwardMethod,
)


def with_window_slots(attend):
    def corrected(self, query, output, k_cache, v_cache, slots, *rest, **options):
        if self.use_sliding_window_kv_pool and options["sliding_window_size"]:
            window = torch_native_backend.IdSpaceKind.SLIDING_WINDOW
            slots = self.runner_ids.ids_in(window, slots.long().ravel()).view(slots.shape)
        return attend(self, query, output, k_cache, v_cache, slots, *rest, **options)

    return corrected


AttentionBackendRegistry.register("torch_native", lambda *_: AttnForwardMethod.MLA)
_kernel = torch_native_backend.TorchNativeAttnBackend
_kernel._run_sdpa_forward_extend = with_window_slots(_kernel._run_sdpa_forward_extend)
_kernel._run_sdpa_forward_decode = with_window_slots(_kernel._run_sdpa_forward_decode)

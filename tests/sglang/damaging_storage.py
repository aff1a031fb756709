"""A control: the real backend, which zeroes a page that it has read while a marker file exists."""

import os
from pathlib import Path

from kvferry_sglang import KvferryStorage


class DamagingStorage(KvferryStorage):
    def batch_get_v1(self, keys, host_indices, extra_info=None):
        results = super().batch_get_v1(keys, host_indices, extra_info)
        config, pool = self._config, self._registered["kv"]
        is_last_rank = (config.tp_rank + 1, config.pp_rank + 1) == (config.tp_size, config.pp_size)
        if is_last_rank and Path(os.environ["DAMAGE_MARKER"]).exists():
            zeros = pool.get_dummy_flat_data_page().zero_()
            pool.set_from_flat_data_page(int(host_indices[-pool.page_size]), zeros)
        return results

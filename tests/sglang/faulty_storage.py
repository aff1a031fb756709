"""The real backend, with a fault in the last rank. The file in FAULT_FILE names the fault."""

import os
from pathlib import Path

from kvferry_sglang import KvferryStorage

GOOD_PAGES = 5


class FaultyStorage(KvferryStorage):
    def batch_get_v1(self, keys, host_indices, extra_info=None):
        results, pool = super().batch_get_v1(keys, host_indices, extra_info), self._registered["kv"]
        if self._fault() in ("damage", "short read"):
            zeros = pool.get_dummy_flat_data_page().zero_()
            pool.set_from_flat_data_page(int(host_indices[-pool.page_size]), zeros)
        if self._fault() == "short read":
            return [index < GOOD_PAGES for index in range(len(keys))]
        return results

    def batch_set_v1(self, keys, host_indices, extra_info=None):
        pages = GOOD_PAGES if self._fault() == "short write" else len(keys)
        slots = host_indices[: pages * self._registered["kv"].page_size]
        return super().batch_set_v1(keys[:pages], slots, extra_info) + [False] * (len(keys) - pages)

    def _fault(self):
        config, file = self._config, Path(os.environ["FAULT_FILE"])
        is_last_rank = (config.tp_rank + 1, config.pp_rank + 1) == (config.tp_size, config.pp_size)
        return file.read_text() if is_last_rank and file.exists() else None

"""What every connector needs: reconnecting, fencing, private daemons and model identity.

Nothing here knows any engine, or imports torch. `kvferry_vllm` is the worked example, and
docs/architecture.md lists the files outside the package that a new connector touches. The steps
below are for an engine whose ranks use the same block ids at the same time. `kvferry_sglang` shows
how to serve ranks that each call by themselves.

How to write a connector for a new engine
-----------------------------------------
A connector has two sides. Each *rank* is an engine process that owns a part of the KV cache's
memory. The *scheduler* is the one thread that decides what to look up, load and store. If every
rank runs a scheduler of its own, make the scheduler's objects in rank 0 only and broadcast their
answers, because those depend on timing.

Workers copy outside the engine's CUDA streams, and do not wait for them. So start a store or an
offer only after every rank's GPU has finished the step that wrote its blocks, and load only into
blocks that no running step uses.

When the engine starts:

1. Point `logs.use_logger` at the engine's log. Read the user's configuration with `read` of
   `settings.EngineSettings`, or of a subclass with more fields. Refuse, by name, every engine
   feature whose KV the connector cannot cache correctly.
2. In rank 0, compute the engine's identity: a digest of everything besides the request that its KV
   depends on. If two engines may compute different KV, their identities must differ.
   `identity.weights` digests the model's files.
3. In rank 0, make `attachment.PoolNames.unique(engine)`. If the settings name no leader, also call
   `private_daemons.start_private_leader`. Send the identity, the pool names and any `PrivateLeader`
   to all ranks and to the scheduler. Each of them gets its `Client` from `settings.connect`.
4. In each rank, call `private_daemons.start_private_worker` if the leader is private, with the size
   of the rank's KV cache. Then hand that cache's tensors to an `attachment.AttachmentKeeper`, so
   that the rank's worker can copy straight in and out of them. They must have their blocks on axis
   0, must not overlap, and must be in memory from `kvferry.shared_array` or `cudaMalloc`. Describe
   their bytes with a `kvferry.Format`, whose `model_id` is the identity, and pass the
   `layer_groups` of step 5 too.
5. In the scheduler, make a `connection.CacheConnection`, with the engine's `block_tokens` and
   `layer_groups`. If those differ in the length of their blocks, the module `layer_groups` maps
   them onto the cache's. Also make a `transfers.TransferTracker`, which keeps the engine from
   reusing blocks until no worker can touch them, and an `identity.adapters.AdapterIdentities`.

To load a request's hit, in the scheduler:

6. Make a `cached_request.CachedRequest`, and set its `prompt`. Until then, the request is neither
   looked up nor stored. Salt the `kvferry.Prompt` with both the identity and the request's own
   cache salt, which keeps tenants apart. Pass it the request's media, and the adapter identity that
   `AdapterIdentities.check` gives its callback. If that is None, leave `prompt` unset.
7. Call `start_lookup`, and then `poll_hit` at each step until it returns a number of tokens.
   Keep calling it while the request waits for memory, since it renews a lookup that is out of date.
8. In the same step as the last `poll_hit`, allocate blocks and call `accept_hit` for the lease.
   Call `tracker.prepare`, and then `tracker.start` with a function that calls `lease.load`. If
   there is no lease or no `connection.cache`, call `tracker.abandon` instead. Then call
   `end_lookup`, whether or not anything is loaded.
9. Keep the request out of the batch until the transfer's `on_end` is called. If that gets None, the
   load failed: use none of its blocks, call `on_load_failed`, and go back to step 7.

To store a request's blocks, where `progress` is its `store_progress`:

10. Before a step, let `tokens` be the length of the full blocks that the request will have after
    it. If `progress.is_due(tokens)`, extend the prompt to that length, and save
    `first = progress.next_block`. Pass the blocks from `first` to the end of `tokens` to
    `tracker.prepare`, and call `progress.on_store_started(tokens)`.
11. After every rank has computed the step, check the adapter again. If its identity is the same and
    there is a `connection.cache`, call `tracker.start` with a function that calls
    `cache.store(prompt, tables, first_block=first, max_tokens=tokens)`. Those two arguments keep it
    from reading blocks that are not pinned. Otherwise call `tracker.abandon`. Call
    `progress.on_store_ended` from `on_end`.
12. When the request ends or is aborted, call its `finish`.

At each step of the engine:

13. Send `CacheConnection.attachment_generation` to every rank's
    `AttachmentKeeper.request_generation`, and bring each `AttachmentKeeper.attachment_generation`
    back to `TransferTracker.on_ranks_fenced`. This is the fence, which `attachment` explains.
14. Call `AdapterIdentities.poll` and `TransferTracker.poll`, which run the callbacks. While
    `len(tracker)` is not zero, keep stepping even if the engine has no requests.

Before the engine frees its KV cache to sleep, call `AttachmentKeeper.suspend` in each rank. When it
wakes up, pass the result of each rank's `AttachmentKeeper.resume` to `CacheConnection.resume`.

At exit, close the `CacheConnection`. Then, in each rank, close the keeper, the client and the
private daemons.

Prefill/decode handoffs are optional. Run `CacheConnection.offer` and `Client.take` through the
tracker too, and end each handoff that is not taken with `CacheConnection.decline`.
`kvferry_vllm.disaggregation` shows how.

While kvferry is down, `CacheConnection.cache` is None, and the engine must compute its prompts as
it would without the connector. Background threads reconnect, attach again and restart private
daemons.

`local_cluster` starts daemons as child processes, for the private daemons here and also for
kvferry's commands, benchmarks and tests.
"""

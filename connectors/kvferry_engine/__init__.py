"""What every engine plug-in needs: reconnecting, fencing, private daemons and model identity.

Nothing here knows any engine, or imports torch. `kvferry_vllm` is the worked example.

How to write a plug-in for a new engine
---------------------------------------
A plug-in has two sides. Each *rank* is an engine process that owns a part of the KV cache's memory.
The *scheduler* is the one thread that decides what to look up, load and store.

When the engine starts:

1. Read the user's configuration into `settings.EngineSettings`, or a subclass with more fields.
   Refuse, by name, every engine feature whose KV the plug-in cannot cache correctly.
2. Compute the engine's identity: a digest of everything besides the tokens that its KV depends on.
   `identity.weights` digests the model's files. Put the identity into every key, as the salt of
   each `kvferry.Prompt`. If two engines may compute different KV, their identities must differ.
3. If the settings name no leader, start one with `private_daemons.start_private_leader` in rank 0,
   and a worker with `private_daemons.start_private_worker` in every rank.
4. In each rank, hand the KV cache's memory to an `attachment.AttachmentKeeper`. The rank's worker
   then copies blocks straight in and out of it. All ranks must use the same `attachment.PoolNames`.
5. In the scheduler, make a `connection.CacheConnection` and a `transfers.TransferTracker`.

For each request, in the scheduler:

6. Make a `cached_request.CachedRequest`, which runs the request's lookup and says when a store is
   due. If the request uses a LoRA adapter, get the name for its keys from `identity.adapters`.
7. Run every load, store and handoff through the `TransferTracker`, which keeps the engine from
   reusing the blocks until no worker can touch them.

At each step of the engine:

8. Send `CacheConnection.generation` to every rank's `AttachmentKeeper.request_generation`, bring
   each `AttachmentKeeper.generation` back to `TransferTracker.on_ranks_fenced`, and call
   `TransferTracker.poll`. This exchange is the fence, which `attachment` explains.

While kvferry is down, `CacheConnection.cache` is None, and the engine must compute its prompts as
it would without the plug-in. Background threads reconnect, attach again and restart private
daemons. They log through `logs.log`, which `logs.use_logger` points at the engine's own log.

`local_cluster` starts daemons as child processes, for the private daemons here and also for
kvferry's commands, benchmarks and tests.
"""

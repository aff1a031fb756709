"""Lists the settings of SGLang that do not go into an engine's identity.

Every other flag and SGLANG_* variable is hashed whenever it is set, so a new one can cause misses
but never a wrong hit. A choice of kernel or batch size that changes only rounding is ignored, since
one engine's results already vary in that way from batch to batch. Each list is shell patterns,
separated by spaces.
"""

# These can change KV, but their effect is in the identity or in the keys in another form: as the
# digests of the model's files and config, its resolved settings, or the layout of a rank's pages.
HASHED_ELSEWHERE = """
    attention_backend context_length decode_attention_backend device dtype hicache_mem_layout
    json_model_override_args kv_cache_dtype load_format lora_paths model_path page_size pp_size
    prefill_attention_backend quantization revision speculative_draft_model_path
    speculative_draft_model_revision tp_size trust_remote_code
"""

_PROCESSES = """
    *_timeout attn_dp_size base_gpu_id custom_sigquit_handler dist_init_addr download_dir dp_size
    enable_dp_lm_head enable_p2p_check ep_size gated_launch_port gc_* gpu_id_step
    load_balance_method nccl_port nnodes node_rank numa_node pp_async_batch_depth
    pp_max_micro_batch_size random_seed sleep_on_idle use_ray weight_loader_*
"""
# Keys are made of token ids, so nothing before the tokens or after the logits matters.
_SERVING = """
    reasoning_parser tool_call_parser
    *api_key *chat_template* *tokenizer* allow_auto_truncate batch_notify_size
    completion_template constrained_json_* enable_cache_report enable_custom_logit_processor
    enable_fp32_lm_head enable_http* enable_response_store enable_return_* enable_ssl_refresh
    enable_strict_thinking enable_watermark fastapi_root_path file_storage_path grammar_backend
    grpc_* host http2_* incremental_streaming_output port preferred_sampling_params return_*_ids
    sampling_* served_model_name sidecar* skip_server_warmup ssl_* stream_* tool_server warmups
    watermark_*
"""
_MONITORING = """
    *_buckets *_metrics *_metrics_* bucket_* crash_dump_folder decode_log_interval
    enable_request_time_stats_logging enable_trace extra_metric_labels forward_pass_metrics_*
    kv_events_config load_publish_endpoint load_snapshot_publish_interval log_* otlp_* stat_loggers
    trace_modules uvicorn_*
"""
_SCHEDULING = """
    *_priority_* *prefill_delayer* chunked_prefill_size disable_overlap_schedule
    enable_dynamic_chunking enable_mixed_chunk max_device_loras max_host_loras max_mamba_cache_size
    max_prefill_tokens max_queued_requests max_running_requests* max_total_tokens
    mamba_full_memory_ratio mem_fraction_static num_continuous_decode_steps prefill_decode_*
    prefill_max_requests priority_scheduling_* radix_eviction_policy* retraction_policy schedule_*
    scheduler_recv_interval speculative_eagle_topk speculative_num_* swa_full_tokens_ratio
"""
_CACHES = """
    disaggregation_* enable_hierarchical_cache hicache_host_memory_* hicache_io_backend
    hicache_ratio hicache_size hicache_storage_backend* hicache_storage_prefetch_*
    hicache_write_policy num_reserved_decode_tokens
"""
_KERNELS = """
    *cuda_graph* *torch_compile* disable_custom_all_reduce disable_flashinfer_autotune
    enable_memory_saver enable_mscclpp enable_nccl_nvls enable_symm_mem pre_warm_nccl
"""
IGNORED = _PROCESSES + _SERVING + _MONITORING + _SCHEDULING + _CACHES + _KERNELS

# These are without the prefix SGLANG_. Kubernetes sets *_PORT* and *SERVICE_* for each Service.
IGNORED_VARIABLES = """
    *_API_KEY *CACHE_DIR *_PORT *_PORT_* *SERVICE_HOST *_TIMEOUT BLOCK_NONZERO_RANK_CHILDREN
    CPU_OMP_THREADS_BIND DISAGGREGATION_* DISTRIBUTED_INIT_METHOD_OVERRIDE
    ENABLE_DETERMINISTIC_INFERENCE ENABLE_TORCH_COMPILE HICACHE_* HOST_IP
    HUGEPAGE_* IS_FIRST_RANK_ON_NODE JIT_* LOG_* LOGGING_* NUMA_* OTLP_* PORT PORT_* PROFILE_*
    RUN_ID SET_CPU_AFFINITY TIMEOUT_* TORCH_PROFILER_DIR TRACE_* USE_CPU_ENGINE
"""

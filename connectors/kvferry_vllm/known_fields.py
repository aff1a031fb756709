"""Lists which fields of vLLM's configuration affect KV, in any supported version.

A field that is not listed here is hashed into the engine's identity, so a new one can cause misses
but never a wrong hit. A choice of kernel or batch size that changes only rounding is ignored, since
one engine's results already vary in that way from batch to batch.
"""


class Section:
    """Classifies the fields of one config class. Each argument is names separated by spaces."""

    def __init__(self, *, hashed: str = "", hashed_elsewhere: str = "", ignored: str = "") -> None:
        # These fields can change KV, so they are in the identity unless they have their default.
        # Unlisted fields are too, so only the test that every field is classified reads this set.
        self.hashed = frozenset(hashed.split())
        # These fields can change KV too, but their effect is already in the digests of the
        # model's files and config, in the format, or in the cache's layer groups.
        self.hashed_elsewhere = frozenset(hashed_elsewhere.split())
        # These fields do not change the KV of any engine that the connector accepts.
        self.ignored = frozenset(ignored.split())


# The keys are dotted paths from VllmConfig. A nested config without an entry of its own is
# classified as a whole, as one field of its parent.
SECTIONS = {
    # Weight transfer is refused at start, and pooling is not cached.
    # quant_config is built from the model's config and the settings of quantization.
    "": Section(
        hashed="additional_config model_share_config",
        hashed_elsewhere="num_hash_lookahead_tokens quant_config",
        ignored="""
            aux_output_config ec_events_config ec_transfer_config instance_id kv_events_config
            kv_transfer_config logging_config mamba_config observability_config offload_config
            optimization_level performance_mode profiler_config reasoning_config shutdown_timeout
            structured_outputs_config watchdog_config watermark_config weight_transfer_config
        """,
    ),
    # Keys are made of token ids, so the tokenizer does not matter. The seed matters only to
    # dummy weights, and max_model_len only to some kinds of RoPE.
    "model_config": Section(
        hashed="""
            code_revision convert model_class_overrides model_impl quantization_config revision
            runner
        """,
        hashed_elsewhere="""
            config_format disable_sliding_window dtype hf_config hf_config_path hf_overrides
            hf_text_config is_submodel_config max_model_len model model_weights quantization seed
            trust_remote_code word_embeddings_untied_by_checkpoint
        """,
        ignored="""
            allow_deprecated_quantization allowed_local_media_path allowed_media_domains
            checkpoint_prepare_on_startup disable_cascade_attn enable_cumem_allocator
            enable_nccl_comm_suspend enable_prompt_embeds enable_sleep_mode enable_trace_replay
            enforce_eager generation_config hf_token io_processor_plugin logits_processors
            logprobs_mode masked_token_ids max_logprobs override_generation_config pooler_config
            renderer_num_workers return_sampling_mask served_model_name skip_tokenizer_init
            sleep_mode_backend sleep_mode_offload_cudagraph sleep_preserve_parameter_names
            spec_target_max_model_len tokenizer tokenizer_mode tokenizer_revision use_fp64_gumbel
        """,
    ),
    # vLLM's hash of an image leaves out the engine's own settings for processing it.
    "model_config.multimodal_config": Section(
        hashed="""
            media_io_kwargs mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_only
            mm_processor_kwargs video_pruning_method video_pruning_rate
        """,
        ignored="""
            allow_missing_mm_embeddings enable_mm_embeds interleave_mm_strings language_model_only
            limit_per_prompt mm_device_do_normalize mm_encoder_attn_backend
            mm_encoder_fp8_scale_save_every_wrap mm_encoder_fp8_scale_save_margin
            mm_encoder_fp8_scale_save_path mm_encoder_tp_mode mm_hasher_algorithm
            mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type
            mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc skip_mm_profiling
        """,
    ),
    # kv_sharing_fast_prefill and ReplaySSM are refused at start.
    "cache_config": Section(
        hashed="kv_cache_dtype_skip_layers sliding_window_cache_dtype swa_bounded_replay",
        hashed_elsewhere="""
            block_size cache_dtype is_attention_free kv_cache_layout mamba_block_size
            mamba_cache_dtype mamba_page_size_padded mamba_ssm_cache_dtype skip_page_size_padded
            sliding_window
        """,
        ignored="""
            _block_size_resolved _extensible_kv_cache_resolved cache_hit_alignment_tokens
            effective_attention_block_size enable_extensible_kv_cache
            enable_mamba_shared_prefix_checkpoint enable_prefix_caching gpu_memory_utilization
            hash_block_size kv_cache_max_concurrency kv_cache_memory_bytes kv_cache_size_tokens
            kv_offloading_backend kv_offloading_size kv_sharing_fast_prefill mamba_cache_mode
            num_cpu_blocks num_gpu_blocks num_gpu_blocks_override prefix_cache_retention_interval
            prefix_caching_hash_algo prefix_match_unit replayssm_buffer_len
            simple_cpu_offload_num_blocks use_kda_recoverssm use_replayssm user_specified_block_size
        """,
    ),
    "attention_config": Section(
        hashed="""
            backend_per_kind disable_flashinfer_q_quantization flashinfer_paged_backend
            hisparse_config indexer_kv_dtype indexer_logits_dtype indexer_sparse_logits
            minimax_m3_msa_decode_backend trtllm_ragged_backend use_non_causal
            use_prefill_query_quantization use_trtllm_attention
        """,
        hashed_elsewhere="backend",
        ignored="""
            flash_attn_max_num_splits_for_cuda_graph flash_attn_version flex_attn_block_m
            flex_attn_block_n flex_attn_kv_block_size flex_attn_q_block_size indexer_decode_cp
            indexer_tp_shard_min_rows minimax_m3_indexer_cp mla_prefill_backend sparse_mla_force_mqa
            sparse_mla_prefill_workspace_factor sparse_mla_shard_q sparse_mla_shard_q_min_tokens
            sparse_mla_shard_q_mode tokenspeed_mla_min_split_kv tq_max_kv_splits_for_cuda_graph
        """,
    ),
    "lora_config": Section(
        hashed="""
            enable_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras
            enable_tower_connector_lora lora_dtype target_modules
        """,
        ignored="""
            default_mm_loras fully_sharded_loras max_cpu_loras max_expert_lora_rank
            max_lora_cls_labels max_lora_rank max_loras specialize_active_lora split_k_reduction
        """,
    ),
    "load_config": Section(
        hashed="ignore_patterns load_format model_loader_extra_config",
        ignored="""
            device download_dir pt_load_map_location release_weight_page_cache
            safetensors_load_strategy safetensors_prefetch_block_size
            safetensors_prefetch_num_threads shuffle_safetensors_files use_tqdm_on_load
        """,
    ),
    # Some of these backends quantize activations, and others do not.
    "kernel_config": Section(
        hashed="""
            amd_kernels linear_backend linear_backend_per_quant moe_backend monokernel
            sparse_indexer_topk_backend step5_attention_backend
        """,
        ignored="""
            b12x_moe_uncompressed_scales deepep_v2_do_cpu_sync deepep_v2_do_expand
            enable_cutedsl_warmup enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune
            enable_jit_warmup enable_rocm_aiter_gemm_warmup enable_rocm_segmented_attn_autotune
            flashinfer_sparse_mla_kernel ir_op_priority rdna_hybrid_w4a16_prefill_dequant
        """,
    ),
    "compilation_config": Section(
        hashed="inductor_passes",
        ignored="""
            backend cache_dir compilation_time compile_cache_save_format compile_mm_encoder
            compile_ranges_endpoints compile_sizes cudagraph_capture_sizes cudagraph_copy_inputs
            cudagraph_decoder_replay cudagraph_mm_encoder cudagraph_mode cudagraph_num_of_warmups
            cudagraph_specialize_lora custom_ops debug_dump_path
            decode_cudagraph_capture_request_sizes decoder_replay_cudagraph_capture_sizes
            decoder_replay_trim_threshold disabled_custom_ops dynamic_shapes_config
            enabled_custom_ops encoder_compilation_time encoder_cudagraph_max_frames_per_batch
            encoder_cudagraph_max_token_budget encoder_cudagraph_max_vision_items_per_batch
            encoder_cudagraph_token_budgets fast_moe_cold_start inductor_compile_config
            ir_enable_torch_wrap local_cache_dir max_cudagraph_capture_size
            max_decode_cudagraph_capture_requests max_decode_cudagraph_capture_tokens
            max_prefill_cudagraph_capture_tokens mode prefill_cudagraph_capture_token_sizes
            splitting_ops static_all_moe_layers static_forward_context traced_files
            use_breakable_cudagraph use_inductor_graph_partition
        """,
    ),
    "compilation_config.pass_config": Section(
        ignored="""
            eliminate_noops enable_qk_norm_rope_fusion fi_allreduce_fusion_max_size_mb
            fuse_act_padding fuse_act_quant fuse_allreduce_rms fuse_attn_quant
            fuse_mla_dual_rms_norm fuse_norm_quant fuse_qk_norm_rope_kvcache fuse_rope_kvcache
            fuse_rope_kvcache_cat_mla rope_kvcache_fusion_max_token_num
        """,
    ),
    # Context parallelism is refused at start.
    "parallel_config": Section(
        hashed="worker_cls worker_extension_cls",
        hashed_elsewhere="pipeline_parallel_size tensor_parallel_size",
        ignored="""
            _all2all_backend_auto_one_sided _allow_auto_resolve_cp_interleave_size
            _api_process_count _api_process_rank _coord_store_port _data_parallel_master_port_list
            _numa_bind_auto all2all_backend all2all_timeout_seconds assigned_physical_gpu_ids
            cp_kv_cache_interleave_size cpu_distributed_timeout_seconds data_parallel_backend
            data_parallel_coordinator_startup_timeout_seconds data_parallel_external_lb
            data_parallel_hybrid_lb data_parallel_index data_parallel_master_ip
            data_parallel_master_port data_parallel_rank data_parallel_rank_local
            data_parallel_rpc_port data_parallel_size data_parallel_size_local
            dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule dcp_comm_backend
            dcp_kv_cache_interleave_size dcp_q_replicate decode_context_parallel_size
            disable_custom_all_reduce disable_nccl_for_dp_synchronization
            distributed_executor_backend distributed_timeout_seconds dp_sync_interval
            elastic_ep_max_dp_size enable_batch_sharded_sampling enable_dbo enable_elastic_ep
            enable_ep_weight_filter enable_eplb enable_expert_parallel enable_fault_tolerance
            enable_hc_sp enable_shm_tensor_arena eplb_config expert_placement_strategy
            fault_tolerance_config is_moe_model master_addr master_port max_parallel_loading_workers
            mori_ep_v2 nnodes node_rank numa_bind numa_bind_cpus numa_bind_nodes placement_group
            prefill_context_parallel_size rank ray_runtime_env ray_workers_use_nsight ubatch_size
            world_size
        """,
    ),
    "scheduler_config": Section(
        hashed="scheduler_cls",
        hashed_elsewhere="disable_hybrid_kv_cache_manager runner_type",
        ignored="""
            async_scheduling async_scheduling_depth cache_aware_admission_threshold
            cache_aware_admission_window disable_chunked_mm_input enable_chunked_prefill
            enable_prefill_hold encoder_cache_size is_multimodal_model long_prefill_token_threshold
            long_prefill_token_threshold_adaptive max_async_kv_loads_per_step max_num_active_seqs
            max_num_batched_tokens max_num_encoder_input_tokens max_num_inflight_kv_loads
            max_num_queued_reqs max_num_queued_tokens max_num_scheduled_tokens max_num_seqs policy
            pp_microbatch_min_tokens prefill_hold_max_wait prefill_hold_ttft_weight
            prefill_schedule_interval scheduler_reserve_full_isl stream_interval watermark
        """,
    ),
    # This section counts only for a method with draft KV. Rejected tokens are never stored.
    "speculative_config": Section(
        hashed="""
            attention_backend code_revision custom_method draft_decode_context_parallel_size
            draft_load_config draft_tensor_parallel_size index_share_for_mtp_iteration
            kv_cache_dtype max_model_len method moe_backend num_speculative_tokens_per_batch_size
            parallel_drafting prefill_context_kv_only quantization revision speculator_options
            use_heterogeneous_vocab
        """,
        hashed_elsewhere="draft_model_config model num_speculative_tokens subfolder",
        ignored="""
            disable_eagle_block_drop disable_lookahead_block_hashes disable_padded_drafter_batch
            draft_enable_eplb draft_lm_head_quantization draft_parallel_config draft_sample_method
            draft_temperature_scale dspark_draft_topk enable_adaptive_verification enforce_eager
            fly_entropy_threshold fly_entropy_top_k fly_window_size prefill_skip_draft_verification
            prompt_lookup_max prompt_lookup_min rejection_sample_method
            resolved_draft_num_redundant_experts suffix_decoding_corpus_tokens
            suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor
            suffix_decoding_max_tree_depth suffix_decoding_min_token_prob
            synthetic_acceptance_length synthetic_acceptance_rates target_model_config
            target_parallel_config tensor_parallel_size use_local_argmax_reduction xpress_topc
        """,
    ),
    "device_config": Section(
        hashed_elsewhere="device device_type",
    ),
    "diffusion_config": Section(
        hashed="canvas_length max_denoising_steps model_options",
    ),
    "engram_config": Section(
        ignored="""
            cpu_offload disk_offload dp_shared_memory embedding_across_dp peer_group_fetch
            peer_group_rdma_inflight peer_group_size peer_group_store peer_group_thp_dir
            peer_group_transport use_thp
        """,
    ),
    "ec_manager_config": Section(
        hashed="encoder_cache_manager_cls manager_config",
    ),
}

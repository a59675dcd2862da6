#include "models/families.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "models/split.hpp"

namespace nybble::models {
namespace {

/// Each text is a list of words with spaces between them. `Architecture` explains the fields.
struct Family {
  std::string_view types;  ///< Values of `model_type`, or diffusers' classes. A * at the end is any rest.
  ExpertLayers expert_layers{};
  bool stacks_dense_experts = false;
  bool transposes_experts = false;
  bool has_conv1d = false;
  /// Patterns of the layers that stay dense, under the names in checkpoints and under those in the model.
  std::string_view dense{};
  std::string_view reason{};
  bool unstacks_experts = false;
  std::string_view misread_in{};
  std::string_view tied_heads{};
  std::string_view renames{};
};

constexpr ExpertLayers kNamedExperts = {"gate_proj", "up_proj", "down_proj"};
constexpr ExpertLayers kNumberedExperts = {"w1", "w3", "w2"};

constexpr std::string_view kDiffusersFloat32 = "diffusers keeps it in float32";
constexpr std::string_view kShared = "several modules share it";
constexpr std::string_view kMisnamed = "readers would misread the names of its parts";
constexpr std::string_view kReshaped = "transformers reshapes it while loading";

// A type may be in several rows, and one that needs nothing special is in none. The sweep in
// tests/python/sweep compares this table with transformers' code, and names the layers that lack a row.
constexpr Family kFamilies[] = {
    // How experts and transposed layers are stored.
    {.types = "mixtral* minimax minimax_m2 minimax_m3_vl phimoe*", .expert_layers = kNumberedExperts},
    {.types =
         "qwen2_moe* qwen3_moe* qwen3_next* qwen3_5_moe* qwen3_omni_moe* deepseek_v* glm4_moe* glm4v_moe "
         "olmoe* ernie4_5_moe* hunyuan_v1_moe* dots1*",
     .expert_layers = kNamedExperts},
    {.types = "qwen3_vl_moe*", .expert_layers = kNamedExperts, .stacks_dense_experts = true},
    {.types = "llama4*",
     .expert_layers = kNamedExperts,
     .stacks_dense_experts = true,
     .transposes_experts = true},
    {.types = "gpt_oss* openai_privacy_filter* aria* ergo*", .transposes_experts = true},
    {.types = "gpt2 openai-gpt imagegpt decision_transformer clvp", .has_conv1d = true},

    // Layers whose code does more with the weight than multiply by it.
    {.types = "mamba falcon_mamba jamba", .dense = "dt_proj", .reason = kReadDirectly},
    {.types = "deberta", .dense = "self.in_proj", .reason = kReadDirectly},
    {.types = "deepseek_v4*", .dense = "wo_a o_a_proj", .reason = kReadDirectly},
    {.types = "detr conditional_detr maskformer", .dense = "bbox_attention", .reason = kReadDirectly},
    {.types = "gemma3n*", .dense = "altup.*_coefs", .reason = kReadDirectly},
    {.types = "ibert", .dense = "encoder", .reason = kReadDirectly},
    {.types = "layoutlmv2 layoutlmv3 pp_doclayout_v2", .dense = "rel_pos*_bias", .reason = kReadDirectly},
    {.types = "mask2former", .dense = "cross_attn.out_proj", .reason = kReadDirectly},
    {.types = "oneformer",
     .dense = "multihead_attn.out_proj query_transformer.*.self_attn.out_proj",
     .reason = kReadDirectly},
    {.types = "reformer", .dense = "self_attention.query_key self_attention.value", .reason = kReadDirectly},
    {.types = "rwkv", .dense = "attention.output feed_forward.value", .reason = kReadDirectly},
    {.types = "siglip* phi4_multimodal", .dense = "head.attention.out_proj", .reason = kReadDirectly},
    {.types = "wavlm", .dense = "attention.[qkv]_proj attention.out_proj", .reason = kReadDirectly},

    // Embeddings under other names.
    {.types = "bark", .dense = "input_embeds_layers", .reason = kEmbedding},
    {.types = "canine", .dense = "HashBucket*", .reason = kEmbedding},
    {.types = "dab-detr", .dense = "patterns", .reason = kEmbedding},
    {.types = "deepseek_ocr2*", .dense = "query_768* query_1024*", .reason = kEmbedding},
    {.types = "eomt* videomt", .dense = "query", .reason = kEmbedding},
    {.types = "grounding-dino mm-grounding-dino", .dense = "reference_points", .reason = kEmbedding},
    {.types = "lw_detr rf_detr", .dense = "query_feat", .reason = kEmbedding},
    {.types = "mask2former", .dense = "queries_features", .reason = kEmbedding},
    {.types = "oneformer", .dense = "prompt_ctx", .reason = kEmbedding},
    {.types = "phi4_multimodal", .dense = "bias_values", .reason = kEmbedding},
    {.types = "sam* edgetam*",
     .dense = "*_token mask_tokens point_embed detr_decoder.reference_points",
     .reason = kEmbedding},
    {.types = "speecht5", .dense = "pe_k", .reason = kEmbedding},
    {.types = "wavtokenizer", .dense = "norm.scale norm.shift", .reason = kEmbedding},

    // Encoders whose checkpoints have other names than their modules.
    {.types = "cohere_asr_v2", .dense = "encoder_bridge", .reason = kEncoder},
    {.types = "cosmos3_omni", .dense = "blocks merger deepstack_merger_list", .reason = kEncoder},
    {.types = "dots3_note", .dense = "audio_encoder vision_encoder", .reason = kEncoder},
    {.types = "hy_v4_vl", .dense = "vit", .reason = kEncoder},
    {.types = "inkling_mm_model", .dense = "audio.encoder", .reason = kEncoder},
    {.types = "minimax_m3_vl", .dense = "patch_merge_mlp", .reason = kEncoder},
    {.types = "mistral_large4",
     .dense = "patch_merger vision_encoder vision_language_adapter",
     .reason = kEncoder},
    {.types = "molmo2 molmo3", .dense = "vision_backbone connector vit", .reason = kEncoder},
    {.types = "nemo_speechlm", .dense = "perception", .reason = kEncoder},
    {.types = "nemotron_h_omni qianfan_ocr", .dense = "mlp1", .reason = kEncoder},
    {.types = "ovis2_5", .dense = "visual_tokenizer vte", .reason = kEncoder},
    {.types = "step3p7", .dense = "vit_large_projector", .reason = kEncoder},
    {.types = "tipsv2", .dense = "vision_encoder", .reason = kEncoder},
    {.types = "unlimited_ocr", .dense = "projector sam_model", .reason = kEncoder},

    // What transformers keeps in float32.
    {.types = "blip-2", .dense = "qformer", .reason = kFloat32},
    {.types = "cohere_asr_v2", .dense = "alignment_head boundary_head", .reason = kFloat32},
    {.types = "deepseek_v4*",
     .dense = "compressor.wkv compressor.wgate compressor.*kv_proj compressor.*gate_proj weights_proj",
     .reason = kFloat32},
    {.types = "kyutai_speech_to_text", .dense = "codec_model", .reason = kFloat32},
    {.types = "slanext", .dense = "structure_attention_cell structure_generator", .reason = kFloat32},

    // And diffusers.
    {.types = "Kandinsky5* Kandinsky6* KandinskyS2V*", .dense = "*modulation", .reason = kDiffusersFloat32},
    {.types = "PAN2*", .dense = "linear", .reason = kDiffusersFloat32},

    // Other reasons.
    {.types = "bark", .dense = "lm_heads", .reason = kHead},
    {.types = "luke", .dense = "entity_predictions.decoder", .reason = kHead},
    {.types = "ergo*", .dense = "gate.linear", .reason = kRouter},
    {.types = "lfm3_vl*", .dense = "patchifier", .reason = kEmbedding},
    {.types = "d_fine deimv2 pp_doclayout_v3 rt_detr_v2",
     .dense = "bbox_embed class_embed",
     .reason = kShared},
    {.types = "pp_doclayout_v3", .dense = "enc_bbox_head enc_score_head", .reason = kShared},
    {.types = "zamba zamba2", .dense = "shared_transf*", .reason = kShared},
    {.types = "ergo*", .dense = "shared_experts", .reason = kReshaped},
    {.types = "inkling2*", .dense = "sconv.weight_proj", .reason = kMisnamed},
    {.types = "qwen4*", .dense = "block_inject_weight", .reason = kMisnamed},
    {.types = "nemo_speechlm", .dense = "mixer.experts", .reason = kReshaped},
    {.types = "radio", .dense = "patch_projection", .reason = kReshaped},
    {.types = "rf_detr tipsv2_text_model", .dense = "self_attn.[qkv]_proj", .reason = kReshaped},

    // Where plain transformers fails. Its readers pass over Falcon's subclass of Linear, find no place for
    // Qwen3-VL's experts, and, beside 4-bit layers, lose the dense tensors that they must join or transpose.
    {.types = "llama4*", .unstacks_experts = true},
    {.types = "falcon", .misread_in = "bitsandbytes deepseek"},
    {.types = "qwen3_vl_moe*", .misread_in = "bitsandbytes compressed-tensors deepseek"},
    {.types = "dinov2 dinov2_with_registers qianfan_ocr tipsv2_vision_model unlimited_ocr",
     .misread_in = "compressed-tensors"},
    {.types = "bailing_hybrid ernie4_5_vl_moe glm5_next* kimi_linear minimax_m3_vl nemo_speechlm olmo_hybrid "
              "ovis2_5 qwen4_exp* qwen4_moe* radio step3p7",
     .misread_in = "nvfp4 mxfp4"},

    // Heads that can be tied to the embedding.
    {.types = "albert", .tied_heads = "predictions.decoder"},
    {.types = "bark", .tied_heads = "fine_acoustics.lm_heads"},
    {.types = "bert big_bird blip deberta deberta-v2 ernie fnet layoutlm megatron-bert mobilebert mra "
              "nomic_bert nystromformer roc_bert roformer squeezebert tapas yoso",
     .tied_heads = "cls.predictions.decoder"},
    {.types = "biogpt trocr", .tied_heads = "output_projection"},
    {.types = "canary cohere_asr* moonshine* whisper", .tied_heads = "proj_out"},
    {.types = "convbert electra", .tied_heads = "generator_lm_head"},
    {.types = "distilbert", .tied_heads = "vocab_projector"},
    {.types = "flaubert xlm", .tied_heads = "pred_layer.proj"},
    {.types = "git", .tied_heads = "output"},
    {.types = "gpt_neox gpt_neox_japanese", .tied_heads = "embed_out"},
    {.types = "granite_speech5_ctc", .tied_heads = "ctc_head"},
    {.types = "luke", .tied_heads = "entity_predictions.decoder"},
    {.types = "modernbert modernbert-decoder", .tied_heads = "decoder"},
    {.types = "neomme", .tied_heads = "unembedding_projection"},
    {.types = "rwkv ultrabert", .tied_heads = "head"},
    {.types = "xlnet", .tied_heads = "lm_loss"},

    // What transformers renames on loading. tests/python/test_loaded_names.py compares these with its code.
    {.types = "altclip", .renames = "layer>layers"},
    {.types = "audio-spectrogram-transformer beit deit ijepa pixio vit vit_mae vit_msn vivit",
     .renames = "encoder.layer>layers intermediate.dense>mlp.fc1 attention.value>v_proj "
                "attention.query>q_proj attention.key>k_proj attention.output.dense>attention.o_proj "
                "output.dense>mlp.fc2"},
    {.types = "axk2", .renames = "W_up>mlp.fc2 W_down>mlp.fc1 q_b_proj>q_gate_proj"},
    {.types = "bailing_hybrid", .renames = "attention>self_attn f_proj>forget_gate.f_proj dense>o_proj"},
    {.types = "cohere_asr",
     .renames = "transf_decoder._decoder>decoder second_sub_layer>encoder_attn first_sub_layer>self_attn "
                "value_net>v_proj third_sub_layer>mlp query_net>q_proj out_projection>o_proj key_net>k_proj "
                "linear_v>v_proj linear_q>q_proj linear_pos>relative_k_proj linear_out>o_proj linear_k>k_proj"
                " dense_out>fc2 dense_in>fc1 log_softmax.mlp.layer0>proj_out "
                "encoder_decoder_proj>decoder.proj pre_encode.out>subsampling.linear"},
    {.types = "cohere_asr_v2",
     .renames = "transf_decoder._decoder>decoder self_attention>self_attn cross_attention>encoder_attn "
                "ffn>mlp linear_v>v_proj linear_q>q_proj linear_out>o_proj linear_k>k_proj "
                "aux_ctc.boundary_head.enc_proj>alignment_head.projector.encoder_projection "
                "pre_encode.out>subsampler.linear decoder.encoder_bridge>multi_modal_projector.linear"},
    {.types = "conditional_detr",
     .renames = "sa_qcontent_proj>self_attn.q_content_proj sa_qpos_proj>self_attn.q_pos_proj "
                "sa_kcontent_proj>self_attn.k_content_proj sa_kpos_proj>self_attn.k_pos_proj "
                "sa_v_proj>self_attn.v_proj ca_qcontent_proj>encoder_attn.q_content_proj "
                "ca_qpos_proj>encoder_attn.q_pos_proj ca_kcontent_proj>encoder_attn.k_content_proj "
                "ca_kpos_proj>encoder_attn.k_pos_proj ca_v_proj>encoder_attn.v_proj "
                "ca_qpos_sine_proj>encoder_attn.q_pos_sine_proj"},
    {.types = "cosmos3_edge",
     .renames = "up_proj>fc1 to_v>v_proj to_q>q_proj to_k>k_proj down_proj>fc2 to_out>o_proj"},
    {.types = "cosmos3_omni",
     .renames = "blocks>visual.blocks deepstack_merger_list>visual.deepstack_merger_list to_v>v_proj "
                "to_q>q_proj to_out>o_proj to_k>k_proj merger>visual.merger"},
    {.types = "d_fine",
     .renames = "fc2>mlp.layers.1 fc1>mlp.layers.0 encoder.encoder>encoder.aifi out_proj>o_proj"},
    {.types = "deepseek_ocr2",
     .renames = "sam_model.blocks>vision_tower.sam_encoder.layers qwen2_model>vision_tower.vision_encoder "
                "projector.layers>multi_modal_projector"},
    {.types = "deepseek_v4",
     .renames = "attn>self_attn ffn>mlp wkv>kv_proj indexer>compressor.indexer wq_b>q_b_proj wgate>gate_proj "
                "indexer.compressor>indexer wq_a>q_a_proj wo_b>o_b_proj wo_a>o_a_proj w3>up_proj w2>down_proj"
                " w1>gate_proj weights_proj>scorer.weights_proj head>lm_head"},
    {.types = "conditional_detr detr", .renames = "q_linear>q_proj k_linear>k_proj"},
    {.types = "dinov2 dinov2_with_registers",
     .renames = "attention.attention.query>attention.q_proj attention.attention.key>attention.k_proj "
                "attention.attention.value>attention.v_proj attention.output.dense>attention.o_proj "
                "weights_in>gate_proj|up_proj weights_out>down_proj"},
    {.types = "dory", .renames = "backbone> g_proj>gate_proj"},
    {.types = "dots3_note",
     .renames = "audio_encoder.dots_encoder.speech_encoder>audio_tower vision_encoder>vision_tower "
                "fc2>down_proj #.fc1>#.mlp.gate_up_proj "
                "audio_encoder.audio_adapter.proj.3>audio_tower.adapter.fc2 "
                "audio_encoder.audio_adapter.proj.1>audio_tower.adapter.fc1 out_proj>o_proj fc3>up_proj "
                "mlp.fc1>mlp.gate_proj #.down_proj>#.mlp.down_proj vision_tower.adapter>vision_tower.merger "
                "conv_out>conv_stem.conv_out"},
    {.types = "ergo",
     .renames = "attention>self_attn wqkv>qkv_proj wo>o_proj feed_forward>mlp up>up_proj output>lm_head "
                "down>down_proj"},
    {.types = "ernie4_5_vl_moe",
     .renames = "vision_model>vision_tower temporal_linear.2>temporal_linear.fc2 "
                "temporal_linear.0>temporal_linear.fc1 spatial_linear.2>spatial_linear.fc2 "
                "spatial_linear.0>spatial_linear.fc1"},
    {.types = "glm5_next glm5_next_text",
     .renames = "f_b_proj>forget_gate.f_b_proj f_a_proj>forget_gate.f_a_proj"},
    {.types = "gpt_neox", .renames = "embed_out>lm_head"},
    {.types = "gradium_phonon_tts", .renames = "in_proj>q_proj|k_proj|v_proj"},
    {.types = "gte",
     .renames = "encoder.layer>layers attention>self_attn qkv_proj>q_proj|k_proj|v_proj "
                "up_gate_proj>up_proj|gate_proj"},
    {.types = "hrm_text",
     .renames = "attn>self_attn gqkv_proj>gate_proj|q_proj|k_proj|v_proj gate_up_proj>gate_proj|up_proj"},
    {.types = "hunyuan_vl",
     .renames = "vit>vision_tower perceive>patch_merger dense_h_to_4h>fc1 dense_4h_to_h>fc2"},
    {.types = "hy_v3", .renames = "shared_mlp>shared_experts"},
    {.types = "hy_v4*", .renames = "linear_gate>gate_proj"},
    {.types = "hy_v4_vl", .renames = "vit>vision_tower dense_h_to_4h>fc1 dense_4h_to_h>fc2"},
    {.types = "hyperclovax_vision_v2", .renames = "vision_projector>projector"},
    {.types = "inkling2*",
     .renames = "visual.backbone>vision_tower llm> attn>self_attn wq_du>q_proj.linear wk_dv>k_proj.linear "
                "wv_dv>v_proj.linear wo_ud>o_proj.linear wr_du>relative_position_bias.linear "
                "gate_attn>o_proj.gate_proj c_fc>fc1 c_proj>fc2 attn_sink_proj>sink_proj "
                "visual.proj_in>vision_tower.merger.linear_1 visual.proj_out>vision_tower.merger.linear_2 "
                "unembed>lm_head"},
    {.types = "inkling_mm_model",
     .renames = "visual>vision_tower llm> attn>self_attn wq_du>q_proj wk_dv>k_proj wv_dv>v_proj wo_ud>o_proj "
                "wr_du>r_proj unembed>lm_head"},
    {.types = "jina_embeddings_v3",
     .renames = "encoder> mixer>self_attn out_proj>o_proj Wqkv>q_proj|k_proj|v_proj"},
    {.types = "kimi_k25",
     .renames = "blocks>layers encoder> wo>attn.proj fc1>fc2 fc0>fc1 proj.2>out_proj proj.0>in_proj "
                "wqkv>attn.wqkv wqkv>q_proj|k_proj|v_proj"},
    {.types = "kimi_linear",
     .renames = "block_sparse_moe>mlp f_b_proj>forget_gate.f_b_proj f_a_proj>forget_gate.f_a_proj"},
    {.types = "laguna", .renames = "shared_expert>shared_experts"},
    {.types = "lara_mini",
     .renames = "linear_attn.in_proj>linear_attn.in_proj_a|linear_attn.in_proj_b|linear_attn.in_proj_qkv|"
                "linear_attn.in_proj_z"},
    {.types = "lfm3 lfm3_vl*", .renames = "gate_proj>g_proj patchifier>patch_embed"},
    {.types = "liquid_codec",
     .renames = "lfm> gate_proj>g_proj from_quantizer>decoder.upsampler.proj "
                "quantizer.fsq.project_out>decoder.quantizer_out_proj "
                "quantizer.fsq.project_in>encoder.quantizer_in_proj to_quantizer>encoder.output_proj "
                "lin>head.linear"},
    {.types = "llava_onevision1_5 llava_onevision1_5_vision", .renames = "mlp.2>linear_fc2 mlp.0>linear_fc1"},
    {.types = "lw_detr",
     .renames = "attention.value>v_proj attention.query>q_proj attention.key>k_proj output>o_proj"},
    {.types = "conditional_detr deformable_detr detr maskformer",
     .renames = "out_proj>o_proj fc2>mlp.fc2 fc1>mlp.fc1"},
    {.types = "mimi",
     .renames = "encoder_transformer>encoder.encoder_transformer "
                "decoder_transformer>decoder.decoder_transformer"},
    {.types = "minicpm5_moe", .renames = "q_proj>q_gate_proj"},
    {.types = "minimax_m3_vl",
     .renames = "vision_model.encoder> block_sparse_moe>mlp "
                "patch_merge_mlp.linear_1>multi_modal_projector.merge_linear_1 "
                "patch_merge_mlp.linear_2>multi_modal_projector.merge_linear_2 "
                "shared_experts.gate_proj>shared_experts.gate_up_proj "
                "shared_experts.up_proj>shared_experts.gate_up_proj"},
    {.types = "mistral_large4*",
     .renames = "^layers.#.attention>layers.#.self_attn vision_encoder>vision_tower "
                "shared_experts>mlp.shared_experts w3>up_proj w2>down_proj w1>gate_proj wo>o_proj wv>v_proj "
                "wq>q_proj wkv_b>kv_b_proj wkv_a_with_mqa>kv_a_proj_with_mqa "
                "^layers.#.feed_forward>layers.#.mlp vision_language_adapter>multi_modal_projector "
                "w_out>linear_2 w_in>linear_1 patch_merger>multi_modal_projector.patch_merger output>lm_head "
                "wk>k_proj"},
    {.types = "mixtral* minimax minimax_m2", .renames = "block_sparse_moe>mlp"},
    {.types = "molmo2*",
     .renames = "vision_backbone.image_vit.transformer.resblocks>vision_tower.layers attention>self_attn "
                "transformer.blocks>layers feed_forward>mlp wv>v_proj wq>q_proj wo>o_proj wk>k_proj "
                "vision_backbone.image_pooling_2d>multi_modal_projector.image_pooling_2d ff_out>down_proj "
                "attn_out>o_proj vision_backbone.image_projector>multi_modal_projector.image_projector "
                "mlp.w2>mlp.fc2 mlp.w1>mlp.fc1 vision_backbone.image_vit>vision_tower w3>up_proj w2>down_proj"
                " w1>gate_proj att_proj>q_proj|k_proj|v_proj ff_proj>gate_proj|up_proj"},
    {.types = "molmo3*",
     .renames =
         "vit.transformer.resblocks>vision_tower.layers attention>self_attn transformer.blocks>layers "
         "ff_out>mlp.down_proj feed_forward>mlp connector>multi_modal_projector "
         "attn_out>self_attn.o_proj wv>v_proj wq>q_proj wk>k_proj "
         "subpatch_loc_k.w_out>grounding.image_encoder.subpatch_location_k_mlp.down_proj "
         "subpatch_loc_k.w_in2>grounding.image_encoder.subpatch_location_k_mlp.pooled_patch_gate_up_proj"
         " subpatch_loc_k.w_in1>grounding.image_encoder.subpatch_location_k_mlp.subpatch_gate_up_proj "
         "wo>o_proj subpatch_q>grounding.head.subpatch_q_proj "
         "patch_q>grounding.head.pooled_patch_q_proj "
         "patch_k>grounding.image_encoder.pooled_patch_k_proj mask_q>grounding.head.mask_q_proj "
         "loc_q>grounding.head.location_classifier mlp.w2>mlp.fc2 mlp.w1>mlp.fc1 "
         "subpatch_hidden>grounding_subpatch_proj.proj "
         "build_subpatch_embeddings>grounding_embed.subpatch_embedding w3>up_proj w2>down_proj "
         "w1>gate_proj vit>vision_tower subpatch_pos_embed>patch_position_embedding "
         "att_proj>self_attn.att_proj ff_proj>mlp.ff_proj att_proj>q_proj|k_proj|v_proj "
         "ff_proj>gate_proj|up_proj"},
    {.types = "nemo_speechlm",
     .renames = "perception.encoder>audio_tower llm> ffn.net.3>mlp.fc2 ffn.net.0>mlp.fc1 "
                "ctc_timestamp.decoder.transformer>word_timestamp_encoder attn.out_proj>self_attn.o_proj "
                "encoder>audio_tower pre_encode.proj>embedder.projection "
                "sortformer_modules.single_hidden_to_spks>classifier.out_proj "
                "sortformer_modules.first_hidden_to_hidden>classifier.dense "
                "sortformer_modules.encoder_proj>proj perception.proj>multi_modal_projector attn>self_attn "
                "w_qkv>q_proj|k_proj|v_proj"},
    {.types = "nemotron_h", .renames = "backbone>"},
    {.types = "nemotron_h_omni",
     .renames = "mlp1.1>multi_modal_projector.linear_1 mlp1.3>multi_modal_projector.linear_2"},
    {.types = "nomic_bert",
     .renames = "encoder> attn>self_attn out_proj>o_proj Wqkv>q_proj|k_proj|v_proj fc11>up_proj "
                "fc12>gate_proj fc2>down_proj"},
    {.types = "ovis2_5",
     .renames = "visual_tokenizer.vit.vision_model.encoder>vision_tower llm> head.0>linear "
                "visual_tokenizer>multi_modal_projector.visual_tokenizer "
                "vte>multi_modal_projector.visual_embeddings_table"},
    {.types = "paddleocr_vl", .renames = "mlp_AR>projector"},
    {.types = "phimoe", .renames = "block_sparse_moe.gate>mlp.router block_sparse_moe>mlp"},
    {.types = "pi0 pi05",
     .renames = "paligemma_with_expert.paligemma>vlm paligemma_with_expert.gemma_expert>dit"},
    {.types = "pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4 rt_detr rt_detr_v2",
     .renames = "encoder.encoder>encoder.aifi out_proj>o_proj fc2>mlp.fc2 fc1>mlp.fc1"},
    {.types = "pp_doclayout_v4",
     .renames = "decoder_roor_order_head>decoder.successor_order_head.proj "
                "decoder_order_head>decoder.relative_order_head.proj "
                "decoder_roor_global_pointer>decoder.successor_order_head.global_pointer "
                "decoder_global_pointer>decoder.relative_order_head.global_pointer"},
    {.types = "qianfan_ocr",
     .renames = "vision_model.encoder>vision_tower ^encoder> attn.proj>attention.projection_layer "
                "mlp1.1>multi_modal_projector.linear_1 mlp1.3>multi_modal_projector.linear_2 "
                "attn.qkv>attention.qkv qkv>q_proj|k_proj|v_proj"},
    {.types = "radio",
     .renames = "radio_model.blocks>encoder.layer attn.proj>attention.o_proj "
                "radio_model.patch_generator.embedder>embeddings.patch_projection "
                "radio_model.patch_generator.video_embedder>embeddings.video_patch_projection attn>attention "
                "qkv>q_proj|k_proj|v_proj"},
    {.types = "rf_detr",
     .renames = "0.encoder.encoder>backbone transformer> linear2>mlp.fc2 linear1>mlp.fc1 output.dense>o_proj "
                "attention.value>v_proj attention.query>q_proj attention.key>k_proj out_proj>o_proj "
                "in_proj>q_proj|k_proj|v_proj"},
    {.types = "sam3_video sam3_tracker*", .renames = "tracker_model> ^detector_model>"},
    {.types = "sapiens2",
     .renames = "blocks>layer attn>attention ffn.w3>mlp.down_proj wv>v_proj wq>q_proj wk>k_proj proj>o_proj "
                "ffn.w12>mlp.gate_proj|mlp.up_proj"},
    {.types = "sarvam_moe param2moe",
     .renames = "attention>self_attn dense>o_proj query_key_value>q_proj|k_proj|v_proj"},
    {.types = "segformer",
     .renames = "encoder.block.#>stages.#.blocks self.query>q_proj self.key>k_proj self.value>v_proj "
                "output.dense>o_proj dense1>fc1 dense2>fc2"},
    {.types = "step3p7",
     .renames = "share_expert>mlp.shared_experts transformer.resblocks>layers c_proj>fc2 c_fc>fc1 "
                "attn>self_attn vit_large_projector>multi_modal_projector in_proj>q_proj|k_proj|v_proj"},
    {.types = "swin",
     .renames = "blocks.#.attention.self>blocks.#.attention attention.query>attention.q_proj "
                "attention.key>attention.k_proj attention.value>attention.v_proj "
                "blocks.#.attention.output.dense>blocks.#.attention.o_proj "
                "blocks.#.intermediate.dense>blocks.#.mlp.fc1 blocks.#.output.dense>blocks.#.mlp.fc2"},
    {.types = "t5gemma2", .renames = "^encoder.layers>encoder.text_model.layers"},
    {.types = "timesfm2_5", .renames = "ff1>fc2 ff0>fc1"},
    {.types = "tipsv2*",
     .renames = "vision_encoder>vision_model text_encoder>text_model "
                "transformer.resblocks.#.attn>transformer.resblocks.#.self_attn "
                "transformer.resblocks>encoder.layers blocks>encoder.layer attn>attention "
                "attention.proj>attention.o_proj c_fc>fc1 c_proj>fc2 qkv>q_proj|k_proj|v_proj "
                "in_proj>q_proj|k_proj|v_proj"},
    {.types = "ultrabert", .renames = "ultrabert> cls>head.decoder"},
    {.types = "ultravbert", .renames = "head.decoder>lm_head head>projection_head"},
    {.types = "unlimited_ocr",
     .renames = "sam_model.blocks>vision_tower.sam_encoder.layers "
                "vision_model.transformer>vision_tower.vision_encoder.encoder "
                "projector.layers>multi_modal_projector qkv_proj>q_proj|k_proj|v_proj"},
};

std::vector<std::string_view> words_of(std::string_view text) { return split(text, ' '); }

bool includes(const Family& family, const std::set<std::string>& types) {
  return std::ranges::any_of(words_of(family.types), [&](std::string_view word) {
    const bool is_prefix = word.ends_with('*');
    if (is_prefix) word.remove_suffix(1);
    const auto next = types.lower_bound(std::string(word));
    return next != types.end() && (is_prefix ? next->starts_with(word) : *next == word);
  });
}

/// The `model_type` of a config, and of those that it holds for the model's parts.
std::set<std::string> types_in(const nlohmann::json& config) {
  std::set<std::string> types;
  for (std::vector pending{&config}; !pending.empty();) {
    const nlohmann::json& part = *pending.back();
    pending.pop_back();
    if (!part.is_object()) continue;
    for (const auto& [key, value] : part.items()) {
      if (key == "model_type" && value.is_string()) types.insert(value.get<std::string>());
      pending.push_back(&value);
    }
  }
  return types;
}

void add(const Family& family, Architecture& to) {
  if (!family.expert_layers[0].empty()) to.expert_layers = family.expert_layers;
  to.stacks_dense_experts |= family.stacks_dense_experts;
  to.transposes_experts |= family.transposes_experts;
  to.has_conv1d |= family.has_conv1d;
  for (const std::string_view pattern : words_of(family.dense)) to.dense.push_back({pattern, family.reason});
  to.unstacks_experts |= family.unstacks_experts;
  std::ranges::copy(words_of(family.misread_in), std::back_inserter(to.misread_in));
  std::ranges::copy(words_of(family.tied_heads), std::back_inserter(to.tied_heads));
  std::ranges::copy(words_of(family.renames), std::back_inserter(to.renames));
}

}  // namespace

bool is_diffusers_config(const nlohmann::json& config) {
  return config.contains("_class_name") && config["_class_name"].is_string() &&
         !config.contains("architectures");
}

Architecture::Architecture(const nlohmann::json& config) : is_diffusers(is_diffusers_config(config)) {
  using Pointer = nlohmann::json::json_pointer;
  if (config.contains("model_type") && config["model_type"].is_string()) model_type = config["model_type"];
  for (const Pointer& size : {Pointer("/vocab_size"), Pointer("/text_config/vocab_size")}) {
    if (config.contains(size) && config[size].is_number_integer()) vocabulary = config[size];
  }
  for (const Pointer& ties : {Pointer("/text_config/tie_word_embeddings"), Pointer("/tie_word_embeddings")}) {
    if (config.contains(ties) && config[ties].is_boolean()) ties_head = config[ties].get<bool>();
  }
  std::set<std::string> types = types_in(config);
  if (is_diffusers) types.insert(model_type = config["_class_name"]);
  for (const Family& family : kFamilies) {
    if (includes(family, types)) add(family, *this);
  }
}

}  // namespace nybble::models

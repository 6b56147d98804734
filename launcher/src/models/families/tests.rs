//! Tests of each family's defaults, and of the options that are rejected.

use std::path::Path;

use crynux_protocol::description::{Attention, DType, Description, Rope, RopeScaling};
use serde_json::{Value, json};

use crate::models::{ModelConfig, Unsupported};

fn config(family: &str, mut json: Value) -> Result<ModelConfig, Unsupported> {
    json["model_type"] = family.into();
    ModelConfig::from_json(json.as_object().unwrap())
}

fn describe(family: &str, json: Value) -> Description {
    config(family, json).unwrap().description
}

fn rope(json: Value) -> Rope {
    describe("llama", json).ropes.remove(0)
}

fn attention(family: &str, json: Value, layer: usize) -> Attention {
    *describe(family, json).layers[layer].attention().unwrap()
}

fn windows(family: &str, mut json: Value) -> Vec<Option<usize>> {
    json["num_hidden_layers"] = 2.into();
    describe(family, json).layers.iter().map(|layer| layer.window()).collect()
}

#[test]
fn defaults_and_biases_give_the_parameter_counts_of_transformers() {
    let biased = json!({"attention_bias": true, "mlp_bias": true});
    for (family, json, parameters) in [
        ("llama", json!({}), 6_738_415_616),
        ("llama", biased.clone(), 6_739_775_488),
        ("mistral", biased.clone(), 7_241_732_096),
        ("qwen2", biased.clone(), 12_049_846_272),
        ("qwen3", json!({}), 12_049_461_248),
        ("qwen3", biased, 12_049_985_536),
        ("gpt2", json!({}), 124_439_808),
        ("mixtral", json!({}), 46_702_792_704),
        ("qwen3_moe", json!({}), 15_350_731_776),
        ("qwen3_5_text", json!({}), 8_953_803_264),
        ("qwen3_5_moe_text", json!({}), 34_660_610_688),
        ("gemma3_text", json!({}), 2_628_658_432),
        ("phi3", json!({}), 3_821_079_552),
        ("gpt_oss", json!({}), 116_829_156_672),
        ("gemma4_text", json!({"hidden_size_per_layer_input": 0}), 3_010_758_430),
        ("gemma4_unified_text", json!({}), 3_010_758_430),
        ("qwen3_next", json!({}), 79_674_391_296),
        ("glm4_moe", json!({"head_dim": 128}), 106_851_591_808),
        ("ministral3", json!({}), 8_489_553_920),
        ("qwen3_vl_moe", json!({"text_config": {}}), 14_023_752_944),
    ] {
        assert_eq!(describe(family, json).parameters(), parameters, "{family}");
    }
}

/// Gemma 4's count is that of its language model.
#[test]
#[ignore = "needs ../shared"]
fn published_configurations_have_the_parameter_counts_of_transformers() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/more-configs");
    for (folder, parameters) in [
        ("openai--gpt-oss-20b", 20_914_757_184),
        ("openai--gpt-oss-120b", 116_829_156_672),
        ("google--gemma-4-26B-A4B", 25_233_141_790),
        ("Qwen--Qwen3-VL-30B-A3B-Instruct", 31_070_754_032),
    ] {
        let mut model = ModelConfig::load(&root.join(folder)).unwrap().description;
        model.vision.take_if(|_| model.family == "gemma4");
        assert_eq!(model.parameters(), parameters, "{folder}");
    }
}

#[test]
fn gemma_4_reads_the_heads_of_full_attention_from_older_and_newer_keys() {
    let heads = |mut json: Value| {
        (json["num_hidden_layers"], json["attention_k_eq_v"]) = (7.into(), true.into());
        let model = describe("gemma4_unified_text", json);
        let of =
            |it: &Attention| (it.kv_heads, it.head_dim, model.ropes[it.rope.unwrap()].dimensions);
        Vec::from_iter(model.attentions().skip(4).map(of))
    };
    let sizes = json!({"head_dim": 64, "num_key_value_heads": 1});
    let older = json!({"global_head_dim": 64, "num_global_key_value_heads": 1});
    let newer = json!({"per_layer_config": {"05": sizes, "06": sizes}});
    // The last layer has full attention, whatever the pattern.
    assert_eq!([older, newer].map(heads), [[(4, 256, 256), (1, 64, 64), (1, 64, 64)]; 2]);
    assert_eq!(heads(json!({"per_layer_config": null})), [(4, 256, 256); 3]);
}

#[test]
fn a_family_s_own_rope_is_the_default_even_for_a_null() {
    for json in [json!({}), json!({"rope_parameters": null})] {
        let rope = describe("gpt_oss", json.clone()).ropes.remove(0);
        let RopeScaling::Yarn { factor, truncate, .. } = rope.scaling else { panic!("{rope:?}") };
        assert_eq!((rope.theta, factor, truncate), (150_000.0, 32.0, false));
        let scaling = attention("ministral3", json, 0).query_scaling.unwrap();
        assert_eq!((scaling.beta, scaling.period), (0.1, 16_384));
    }
    let unscaled = json!({"rope_parameters": {"llama_4_scaling_beta": 0.0}});
    assert_eq!(attention("ministral3", unscaled, 0).query_scaling, None);
}

#[test]
fn absent_and_null_sizes_differ() {
    assert_eq!(attention("qwen2", json!({"num_attention_heads": 64}), 0).kv_heads, 32);
    let null = json!({"num_attention_heads": 64, "num_key_value_heads": null});
    assert_eq!(attention("qwen2", null, 0).kv_heads, 64);
    assert_eq!(attention("qwen2", json!({"hidden_size": 1024}), 0).head_dim, 32);
    assert_eq!(attention("qwen3", json!({"hidden_size": 1024}), 0).head_dim, 128);
    assert_eq!(windows("mistral", json!({})), [Some(4096); 2]);
    assert_eq!(windows("mistral", json!({"sliding_window": null})), [None; 2]);
}

#[test]
fn qwen_has_sliding_windows_only_where_configured() {
    let mut json = json!({"sliding_window": 8, "max_window_layers": 1});
    assert_eq!(windows("qwen2", json.clone()), [None, None]);
    json["use_sliding_window"] = true.into();
    assert_eq!(windows("qwen2", json.clone()), [None, Some(8)]);
    json["layer_types"] = json!(["sliding_attention", "full_attention"]);
    assert_eq!(windows("qwen3", json), [Some(8), None]);
}

#[test]
fn attention_scales_are_pythons_to_the_last_bit() {
    let scale = attention("qwen3", json!({}), 0).scale;
    assert_eq!(scale, 0.08838834764831845);
    assert_ne!(scale, 1.0 / 128f64.sqrt());
    let scales = |json| attention("gpt2", json, 2).scale;
    assert_eq!(scales(json!({"scale_attn_by_inverse_layer_idx": true})), 0.125 / 3.0);
    assert_eq!(scales(json!({"scale_attn_weights": false})), 1.0);
}

#[test]
fn older_and_newer_rope_keys_take_their_precedence() {
    let newer = json!({"rope_type": "default", "rope_theta": 7.0});
    let plain = rope(json!({"rope_parameters": newer, "rope_theta": 5, "rope_scaling": null}));
    assert_eq!((plain.theta, plain.scaling), (7.0, RopeScaling::None));
    let older = json!({"type": "linear", "factor": 2});
    let linear = rope(json!({"rope_parameters": newer, "rope_scaling": older}));
    assert_eq!((linear.theta, linear.scaling), (10_000.0, RopeScaling::Linear { factor: 2.0 }));
}

#[test]
fn yarn_fills_in_its_defaults() {
    let yarn = |factor, attention_factor, original_positions| RopeScaling::Yarn {
        factor,
        attention_factor,
        beta_fast: 32.0,
        beta_slow: 1.0,
        truncate: true,
        original_positions,
    };
    let plain = json!({"rope_scaling": {"type": "yarn", "factor": 4.0, "beta_fast": 0}});
    assert_eq!(rope(plain).scaling, yarn(4.0, 1.138629436111989, 2048));
    let implied = json!({
        "original_max_position_embeddings": 256,
        "rope_scaling": {"type": "yarn", "factor": null, "mscale": 0.7, "mscale_all_dim": 0.7,
                         "original_max_position_embeddings": 512},
    });
    assert_eq!(rope(implied).scaling, yarn(8.0, 1.0, 256));
}

#[test]
fn gemma_reads_its_two_rope_configs_from_older_and_newer_keys() {
    let older = json!({"rope_scaling": {"rope_type": "linear", "factor": 8}, "rope_theta": 5});
    let newer = json!({"rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 5},
        "sliding_attention": {"rope_type": "default"},
    }});
    for model in [older, newer].map(|json| describe("gemma3_text", json)) {
        let of = |layer: usize| model.layers[layer].attention().unwrap().rope.unwrap();
        let (global, local) = (&model.ropes[of(5)], &model.ropes[of(0)]);
        assert_eq!((global.theta, &global.scaling), (5.0, &RopeScaling::Linear { factor: 8.0 }));
        assert_eq!((local.theta, &local.scaling), (10_000.0, &RopeScaling::None));
    }
}

#[test]
fn dtype_wins_over_torch_dtype() {
    let dtype = |json| config("llama", json).unwrap().dtype;
    assert_eq!(dtype(json!({"dtype": "float16", "torch_dtype": "float32"})), Some(DType::Float16));
    assert_eq!(dtype(json!({"dtype": null, "torch_dtype": "bfloat16"})), Some(DType::BFloat16));
    assert_eq!(dtype(json!({})), None);
}

#[test]
fn unsupported_options_are_rejected_by_name() {
    for (family, json, named) in [
        ("deepseek_v3", json!({}), "deepseek_v3"),
        ("gemma3", json!({"text_config": {"quantization_config": {"bits": 4}}}), "quantization"),
        ("gemma3", json!({}), "text_config"),
        ("gemma3_text", json!({"final_logit_softcapping": 30}), "final_logit_softcapping"),
        ("gemma4_text", json!({}), "per-layer inputs"),
        ("gemma4_unified_text", json!({"num_kv_shared_layers": 2}), "shared KV layers"),
        ("gemma4_unified_text", json!({"use_bidirectional_attention": "all"}), "causal"),
        ("gemma4_unified_text", json!({"per_layer_config": {"30": {}}}), "per_layer_config"),
        ("gemma4_unified_text", json!({"per_layer_config": {"1": {"skip": []}}}), "skip"),
        ("gemma4_unified_text", json!({"global_head_dim": 7}), "head size of 7"),
        ("gemma4_unified_text", json!({"rope_parameters": {}}), "sliding_attention"),
        ("glm4_moe", json!({"head_dim": 128, "n_group": 3}), "n_group"),
        ("glm4_moe", json!({"head_dim": 128, "n_group": 32}), "topk_group"),
        ("gpt_oss", json!({"attn_implementation": "sdpa"}), "always eager"),
        ("ministral3", json!({"rope_parameters": {}}), "llama_4_scaling_beta"),
        ("mistral3", json!({"text_config": {"model_type": "mistral4"}}), "mistral4"),
        ("llama", json!({"per_layer_config": {"0": {}}}), "per_layer_config"),
        ("idefics3", json!({"text_config": {"model_type": "opt"}}), "opt"),
        ("mixtral", json!({"num_experts_per_tok": 9}), "num_experts_per_tok"),
        ("phi3", json!({"rope_scaling": {"type": "su", "short_factor": [1]}}), "short_factor"),
        ("qwen2_5_vl", json!({"rope_scaling": {"mrope_section": [1, 2, 3]}}), "mrope_section"),
        ("qwen3_5_text", json!({"linear_num_key_heads": 5}), "linear_num_key_heads"),
        ("qwen3_5_text", json!({"num_hidden_layers": 1, "layer_types": ["mamba"]}), "mamba"),
        ("qwen3_moe", json!({"auto_map": {"AutoModelForCausalLM": "a.B"}}), "auto_map"),
        ("llama", json!({"architectures": ["LlamaForTokenClassification"]}), "TokenClass"),
        ("llama", json!({"quantization_config": {"quant_method": "hqq"}}), "hqq"),
        ("llama", json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
        ("llama", json!({"rope_scaling": {"type": "llama3", "factor": 2}}), "low_freq_factor"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("llama", json!({"hidden_act": "relu2"}), "relu2"),
        ("llama", json!({"num_hidden_layers": 1_000_000_000}), "num_hidden_layers"),
        ("llama", json!({"vocab_size": u64::MAX}), "vocab_size"),
        ("llama", json!({"num_attention_heads": 0}), "num_attention_heads"),
        ("llama", json!({"hidden_size": "4096"}), "hidden_size"),
        ("llama", json!({"num_key_value_heads": 5}), "5 KV heads"),
        ("llama", json!({"head_dim": 7}), "head size of 7"),
        ("llama", json!({"sliding_window": 16}), "sliding_window"),
        ("llama", json!({"dtype": "float64"}), "float64"),
        ("llama", json!({"attn_implementation": "eager"}), "eager"),
        ("mistral", json!({"layer_types": null}), "ministral"),
        ("qwen2", json!({"layer_types": ["full_attention"]}), "each layer"),
        ("gpt2", json!({"add_cross_attention": true}), "cross attention"),
        ("gpt2", json!({"n_head": 7}), "7 attention heads"),
    ] {
        let message = config(family, json).unwrap_err().to_string();
        assert!(message.contains("not supported") && message.contains(named), "{message}");
    }
}

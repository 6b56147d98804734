//! The list of families, and what all of them read alike.

use crynux_protocol::description::{Activation, Description};
use serde_json::Value;

use super::{Names, gemma, gpt2, llama, mistral, moe, phi, qwen, qwen3_5, vision_language};
use crate::models::fields::{Fields, Unsupported};

static FAMILIES: &[Family] = &[
    llama::LLAMA,
    mistral::MISTRAL,
    qwen::QWEN2,
    qwen::QWEN3,
    gpt2::GPT2,
    gemma::GEMMA3,
    gemma::GEMMA3_TEXT,
    phi::PHI3,
    moe::MIXTRAL,
    moe::QWEN3_MOE,
    qwen3_5::DENSE,
    qwen3_5::DENSE_TEXT,
    qwen3_5::SPARSE,
    qwen3_5::SPARSE_TEXT,
    vision_language::IDEFICS3,
    vision_language::SMOLVLM,
    vision_language::QWEN2_5_VL,
    vision_language::QWEN3_VL,
];

#[derive(Debug)]
pub struct Family {
    pub model_type: &'static str,
    /// The classes whose checkpoints can generate text: with a head, and without.
    pub architectures: [&'static str; 2],
    pub describe: fn(Fields) -> Result<Description, Unsupported>,
    pub names: Names,
    pub quirks: Quirks,
}

/// What sets a family apart other than its arithmetic.
#[derive(Clone, Copy, Debug)]
pub struct Quirks {
    /// Its checkpoints still name Python code that transformers has since taken in.
    pub names_adopted_code: bool,
    /// Why the stock worker gives other bytes outside tensor parallel.
    pub differs_on_device_map: Option<&'static str>,
}

impl Quirks {
    pub const NONE: Self = Self { names_adopted_code: false, differs_on_device_map: None };
}

impl Family {
    pub fn of(config: Fields) -> Result<&'static Self, Unsupported> {
        let model_type = config.get("model_type").and_then(Value::as_str);
        let Some(family) = FAMILIES.iter().find(|family| Some(family.model_type) == model_type)
        else {
            let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
            let why = format!("the model types that run are {}", known.join(", "));
            return Err(config.refuse("model_type", why));
        };
        let is_ours = |class: &Value| {
            let class = class.as_str().unwrap_or_default();
            family.architectures.iter().any(|ours| ours.eq_ignore_ascii_case(class))
        };
        let classes = config.get("architectures").and_then(Value::as_array);
        if classes.is_some_and(|classes| !classes.is_empty() && !classes.iter().any(is_ours)) {
            let why = format!("this model type runs as {}", family.architectures[0]);
            return Err(config.refuse("architectures", why));
        }
        Ok(family)
    }
}

/// The language model in `text_config`. The top level says whether its head is tied.
pub fn nested(
    config: Fields,
    tied_by_default: bool,
    describe: impl FnOnce(Fields) -> Result<Description, Unsupported>,
) -> Result<Description, Unsupported> {
    let text = config.optional_object("text_config")?;
    let text =
        text.ok_or_else(|| config.refuse("text_config", "it describes the language model"))?;
    Ok(Description {
        family: config.text("model_type", None)?.into(),
        tied_head: config.flag("tie_word_embeddings", tied_by_default)?,
        head_in_tp_plan: false,
        ..describe(text)?
    })
}

/// For each layer, whether it is of the type `other` and not full attention. Without a list, only
/// the last of every `period` is full.
pub fn layer_types(
    config: Fields,
    layers: usize,
    other: &str,
    period: usize,
) -> Result<Vec<bool>, Unsupported> {
    let Some(types) = config.list::<String>("layer_types", "strings")? else {
        return Ok((1..=layers).map(|depth| depth % period != 0).collect());
    };
    if types.len() != layers {
        return Err(config.refuse("layer_types", "it must list one type for each layer"));
    }
    if types.iter().any(|kind| kind != other && kind != "full_attention") {
        return Err(
            config.refuse("layer_types", format!("the types are full_attention and {other}"))
        );
    }
    Ok(types.iter().map(|kind| kind == other).collect())
}

pub fn activation(
    config: Fields,
    key: &str,
    default: &'static str,
) -> Result<Activation, Unsupported> {
    Ok(match config.text(key, Some(default))? {
        "silu" | "swish" => Activation::Silu,
        "gelu" => Activation::Gelu,
        "gelu_new" => Activation::GeluNew,
        "gelu_pytorch_tanh" => Activation::GeluTanh,
        "relu" => Activation::Relu,
        _ => {
            let why = "the activations are silu, swish, gelu, gelu_new, gelu_pytorch_tanh, relu";
            return Err(config.refuse(key, why));
        }
    })
}

/// Python's `head_dim ** -0.5`, which is C's `pow`. One over a square root can differ in the
/// last bit, so the compiler must not see the exponent.
pub fn attention_scale(head_dim: usize) -> f64 {
    (head_dim as f64).powf(std::hint::black_box(-0.5))
}

pub fn require_whole_heads(hidden: usize, heads: usize) -> Result<(), Unsupported> {
    if hidden.is_multiple_of(heads) {
        return Ok(());
    }
    let what = format!("a hidden size of {hidden} with {heads} attention heads");
    Err(Unsupported::new(what, "the heads must divide it"))
}

/// For families with no window. Given these keys, transformers trims the cache but not the mask.
pub fn forbid_windows(config: Fields) -> Result<(), Unsupported> {
    let keys = ["sliding_window", "attention_chunk_size", "layer_types"];
    config.forbid(&keys, "this model type attends to every position")
}

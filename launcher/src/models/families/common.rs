//! Readers for the `config.json` keys that several families share.

use crynux_protocol::description::{Activation, Description};

use crate::models::fields::{Fields, Unsupported};

/// Describes the language model in `text_config`. The top level says whether its head is tied.
pub fn describe_text_config(
    config: Fields,
    tied_by_default: bool,
    describe: impl FnOnce(Fields) -> Result<Description, Unsupported>,
) -> Result<Description, Unsupported> {
    let text = config.optional_object("text_config")?;
    let text =
        text.ok_or_else(|| config.unsupported("text_config", "it describes the language model"))?;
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
        return Err(config.unsupported("layer_types", "it must list one type for each layer"));
    }
    if types.iter().any(|kind| kind != other && kind != "full_attention") {
        return Err(
            config.unsupported("layer_types", format!("the types are full_attention and {other}"))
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
            return Err(config.unsupported(key, why));
        }
    })
}

/// Python's `head_dim ** -0.5`, which is C's `pow`. One over a square root can differ in the
/// last bit, so the compiler must not see the exponent.
pub fn attention_scale(head_dim: usize) -> f64 {
    (head_dim as f64).powf(std::hint::black_box(-0.5))
}

pub fn require_divisible_heads(model: &Description) -> Result<(), Unsupported> {
    let hidden = model.hidden;
    let Some(odd) = model.attentions().find(|it| !hidden.is_multiple_of(it.heads)) else {
        return Ok(());
    };
    let what = format!("a hidden size of {hidden} with {} attention heads", odd.heads);
    Err(Unsupported::new(what, "the heads must divide it"))
}

/// For families with no sliding window. Given these keys, transformers trims the KV cache but not
/// the mask.
pub fn forbid_sliding_window(config: Fields) -> Result<(), Unsupported> {
    let keys = ["sliding_window", "attention_chunk_size", "layer_types"];
    config.forbid(&keys, "this model type attends to every position")
}

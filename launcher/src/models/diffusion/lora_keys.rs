//! Maps the keys of a LoRA file, in diffusers', peft's or kohya's format, to the pipeline's
//! modules.
//!
//! kohya's keys have underscores for dots, so all names are compared in that form.

use std::collections::HashMap;

use crynux_protocol::diffusion::{Component, Pipeline, Unet};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Down,
    Up,
    Alpha,
}

const SUFFIXES: [(&str, Role); 11] = [
    ("_lora_A_weight", Role::Down),
    ("_lora_B_weight", Role::Up),
    ("_lora_A_default_weight", Role::Down),
    ("_lora_B_default_weight", Role::Up),
    ("_lora_down_weight", Role::Down),
    ("_lora_up_weight", Role::Up),
    ("_lora_linear_layer_down_weight", Role::Down),
    ("_lora_linear_layer_up_weight", Role::Up),
    ("_lora_down_weight_alpha", Role::Alpha),
    ("_lora_alpha", Role::Alpha),
    ("_alpha", Role::Alpha),
];

const KOHYA_PREFIXES: [(&str, &str); 4] = [
    ("lora_unet_", "unet_"),
    ("lora_te_", "text_encoder_"),
    ("lora_te1_", "text_encoder_"),
    ("lora_te2_", "text_encoder_2_"),
];

/// What diffusers called a projection when adapters belonged to attention's processor.
const PROCESSOR_NAMES: [(&str, &str); 5] = [
    (".to_out.0", ".to_out"),
    (".q_proj", ".to_q"),
    (".k_proj", ".to_k"),
    (".v_proj", ".to_v"),
    (".out_proj", ".to_out"),
];

/// A module that a LoRA may change.
#[derive(Clone)]
pub struct Target {
    pub network: &'static str,
    pub module: String,
    pub shape: Vec<usize>,
}

pub struct Targets(HashMap<String, Target>);

impl Targets {
    pub fn of(pipeline: &Pipeline) -> Self {
        let mut targets = HashMap::new();
        let adaptable =
            |component: &Component| matches!(component, Component::Encoder(_) | Component::Unet(_));
        for component in pipeline.components().into_iter().filter(adaptable) {
            for parameter in pipeline.parameters(component) {
                let is_embedding = |module: &&str| module.starts_with("embeddings.");
                let Some(module) = parameter.module().filter(|it| !is_embedding(it)) else {
                    continue;
                };
                let legacy = PROCESSOR_NAMES
                    .iter()
                    .fold(module.to_owned(), |name, (new, old)| name.replace(new, old));
                let (network, shape) = (component.network(), parameter.shape.clone());
                let target = Target { network, module: module.into(), shape };
                let names = [module.into(), legacy].into_iter();
                for name in names.chain(ldm_name(&pipeline.unet, module)) {
                    targets.insert(format!("{network}.{name}").replace('.', "_"), target.clone());
                }
            }
        }
        Self(targets)
    }

    pub fn resolve(&self, key: &str) -> Option<(&Target, Role)> {
        let key = key.replace('.', "_").replace("_processor_", "_").replace("_text_model_", "_");
        let renamed = KOHYA_PREFIXES
            .iter()
            .find_map(|(kohya, ours)| Some(format!("{ours}{}", key.strip_prefix(kohya)?)));
        let key = renamed.unwrap_or(key);
        SUFFIXES
            .iter()
            .find_map(|&(suffix, role)| Some((self.0.get(key.strip_suffix(suffix)?)?, role)))
    }
}

/// A module's name in Stability's original (LDM) UNet, which numbers its blocks consecutively.
/// kohya's SDXL LoRAs use it.
fn ldm_name(unet: &Unet, module: &str) -> Option<String> {
    let parts: Vec<&str> = module.split('.').collect();
    let number = |part: &str| part.parse::<usize>().ok();
    let per_block = unet.layers + 1;
    let (layer, rest) = match parts[..] {
        ["mid_block", "resnets", index, ref rest @ ..] => {
            (format!("middle_block.{}", 2 * number(index)?), rest)
        }
        ["mid_block", "attentions", _, ref rest @ ..] => ("middle_block.1".into(), rest),
        ["down_blocks", block, "downsamplers", ..] => {
            return Some(format!("input_blocks.{}.0.op", (number(block)? + 1) * per_block));
        }
        ["up_blocks", block, "upsamplers", ..] => {
            let block = number(block)?;
            let position = 1 + usize::from(unet.levels[unet.deepest() - block].attends_up);
            return Some(format!(
                "output_blocks.{}.{position}.conv",
                block * per_block + unet.layers
            ));
        }
        [direction @ ("down_blocks" | "up_blocks"), block, kind, index, ref rest @ ..] => {
            let (index, position) =
                (number(block)? * per_block + number(index)?, u8::from(kind != "resnets"));
            match direction {
                "down_blocks" => (format!("input_blocks.{}.{position}", index + 1), rest),
                _ => (format!("output_blocks.{index}.{position}"), rest),
            }
        }
        _ => return None,
    };
    let rest = match rest {
        ["conv1"] => "in_layers.2".into(),
        ["conv2"] => "out_layers.3".into(),
        ["time_emb_proj"] => "emb_layers.1".into(),
        ["conv_shortcut"] => "skip_connection".into(),
        _ => rest.join("."),
    };
    Some(format!("{layer}.{rest}"))
}

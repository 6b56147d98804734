//! The tensors of each component, under the names that diffusers and transformers give them.

use super::{Clip, Component, Level, Pipeline, SafetyChecker, TextEncoder, Unet, UnetBlock, Vae};
use crate::description::{Part, TensorId, TensorSpec};

/// What follows a module's name in those of its adapter's two matrices.
pub const ADAPTER_DOWN: &str = "lora_down";
pub const ADAPTER_UP: &str = "lora_up";

/// The checker's concepts, and how many it has of each kind.
const CONCEPTS: [(&str, usize); 2] = [("concept_embeds", 17), ("special_care_embeds", 3)];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// The name within its network. CLIP's lack the prefixes that vary with transformers' version.
    pub name: String,
    pub shape: Vec<usize>,
}

impl Parameter {
    pub fn elements(&self) -> u64 {
        self.shape.iter().map(|&size| size as u64).product()
    }

    /// The name of its module, if it is the weight of a linear layer or a convolution.
    pub fn module(&self) -> Option<&str> {
        self.name.strip_suffix(".weight").filter(|_| self.shape.len() > 1)
    }
}

impl Pipeline {
    pub fn parameters(&self, component: Component) -> Vec<Parameter> {
        let mut list = ParameterList::default();
        match component {
            Component::Encoder(index) => list.encoder(&self.encoders[index]),
            Component::Unet(block) => list.block(&self.unet, block),
            Component::Vae => list.vae(&self.vae),
            Component::SafetyChecker => {
                self.checker.iter().for_each(|checker| list.checker(checker))
            }
        }
        list.0
    }

    /// What a rank reads for a unit, by name: its parameters, and then its adapters' matrices.
    pub fn tensors(&self, unit: usize) -> Vec<(String, TensorSpec)> {
        let component = self.components()[unit];
        let (own, mut added) = (self.parameters(component), ParameterList::default());
        for parameter in &own {
            if let Some(module) = parameter.module()
                && let Some(adapter) =
                    self.adapters.get(&format!("{}.{module}", component.network()))
            {
                let inputs = parameter.shape[1..].iter().product();
                added.add(format!("{module}.{ADAPTER_DOWN}"), &[adapter.rank, inputs]);
                added.add(format!("{module}.{ADAPTER_UP}"), &[parameter.shape[0], adapter.rank]);
            }
        }
        let tensor = |(item, Parameter { name, shape })| {
            (name, TensorSpec { id: TensorId::item(Some(unit), Part::Pipeline, item), shape })
        };
        own.into_iter().chain(added.0).enumerate().map(tensor).collect()
    }
}

#[derive(Default)]
struct ParameterList(Vec<Parameter>);

impl ParameterList {
    fn add(&mut self, name: impl Into<String>, shape: &[usize]) {
        self.0.push(Parameter { name: name.into(), shape: shape.into() });
    }

    /// A norm, a linear layer or a convolution, with its bias.
    fn affine(&mut self, name: impl std::fmt::Display, shape: &[usize]) {
        self.add(format!("{name}.weight"), shape);
        self.add(format!("{name}.bias"), &shape[..1]);
    }

    fn clip(&mut self, &Clip { layers, width, intermediate, .. }: &Clip) {
        for layer in 0..layers {
            let prefix = format!("encoder.layers.{layer}");
            for projection in ["q", "k", "v", "out"] {
                self.affine(format!("{prefix}.self_attn.{projection}_proj"), &[width, width]);
            }
            self.affine(format!("{prefix}.layer_norm1"), &[width]);
            self.affine(format!("{prefix}.layer_norm2"), &[width]);
            self.affine(format!("{prefix}.mlp.fc1"), &[intermediate, width]);
            self.affine(format!("{prefix}.mlp.fc2"), &[width, intermediate]);
        }
    }

    fn encoder(&mut self, encoder: &TextEncoder) {
        let width = encoder.clip.width;
        self.add("embeddings.token_embedding.weight", &[encoder.vocabulary, width]);
        self.add("embeddings.position_embedding.weight", &[encoder.positions, width]);
        self.clip(&encoder.clip);
        self.affine("final_layer_norm", &[width]);
        if let Some(pooled) = encoder.pooled {
            self.add("text_projection.weight", &[pooled, width]);
        }
    }

    fn checker(&mut self, checker: &SafetyChecker) {
        let (width, patch) = (checker.clip.width, checker.patch);
        self.add("embeddings.class_embedding", &[width]);
        self.add("embeddings.patch_embedding.weight", &[width, 3, patch, patch]);
        self.add("embeddings.position_embedding.weight", &[checker.positions(), width]);
        self.affine("pre_layrnorm", &[width]);
        self.clip(&checker.clip);
        self.affine("post_layernorm", &[width]);
        self.add("visual_projection.weight", &[checker.embedding, width]);
        for (name, count) in CONCEPTS {
            self.add(name, &[count, checker.embedding]);
            self.add(format!("{name}_weights"), &[count]);
        }
    }

    fn resnet(&mut self, prefix: &str, inputs: usize, width: usize, time: Option<usize>) {
        self.affine(format!("{prefix}.norm1"), &[inputs]);
        self.affine(format!("{prefix}.conv1"), &[width, inputs, 3, 3]);
        if let Some(time) = time {
            self.affine(format!("{prefix}.time_emb_proj"), &[width, time]);
        }
        self.affine(format!("{prefix}.norm2"), &[width]);
        self.affine(format!("{prefix}.conv2"), &[width, width, 3, 3]);
        if inputs != width {
            self.affine(format!("{prefix}.conv_shortcut"), &[width, inputs, 1, 1]);
        }
    }

    fn transformer(&mut self, prefix: &str, unet: &Unet, Level { width, depth, .. }: Level) {
        let outer = &[width, width, 1, 1][..if unet.stores_matrices { 2 } else { 4 }];
        self.affine(format!("{prefix}.norm"), &[width]);
        self.affine(format!("{prefix}.proj_in"), outer);
        for layer in 0..depth {
            let prefix = format!("{prefix}.transformer_blocks.{layer}");
            (1..=3).for_each(|norm| self.affine(format!("{prefix}.norm{norm}"), &[width]));
            for (attention, source) in [("attn1", width), ("attn2", unet.context_width)] {
                self.add(format!("{prefix}.{attention}.to_q.weight"), &[width, width]);
                self.add(format!("{prefix}.{attention}.to_k.weight"), &[width, source]);
                self.add(format!("{prefix}.{attention}.to_v.weight"), &[width, source]);
                self.affine(format!("{prefix}.{attention}.to_out.0"), &[width, width]);
            }
            self.affine(format!("{prefix}.ff.net.0.proj"), &[8 * width, width]);
            self.affine(format!("{prefix}.ff.net.2"), &[width, 4 * width]);
        }
        self.affine(format!("{prefix}.proj_out"), outer);
    }

    fn input_layers(&mut self, unet: &Unet) {
        let (width, time) = (unet.levels[0].width, unet.time_width);
        self.affine("conv_in", &[width, unet.latent_channels, 3, 3]);
        let addition = unet.addition.map(|addition| ("add_embedding", addition.width()));
        for (name, inputs) in [("time_embedding", width)].into_iter().chain(addition) {
            self.affine(format!("{name}.linear_1"), &[time, inputs]);
            self.affine(format!("{name}.linear_2"), &[time, time]);
        }
        if let Some(guidance) = unet.guidance_width {
            self.add("time_embedding.cond_proj.weight", &[width, guidance]);
        }
    }

    fn block(&mut self, unet: &Unet, block: UnetBlock) {
        let (prefix, input) = (unet.name(block), unet.input(block));
        let level = unet.levels[input.level];
        let width = level.width;
        // What each residual layer takes in, and how many of them a transformer follows.
        let mut inputs = vec![width; unet.layers];
        let mut transformers = 0;
        match block {
            UnetBlock::Down(index) => {
                match index {
                    0 => self.input_layers(unet),
                    _ => inputs[0] = input.channels,
                }
                if level.attends_down {
                    transformers = inputs.len();
                }
                if index < unet.deepest() {
                    self.affine(format!("{prefix}.downsamplers.0.conv"), &[width, width, 3, 3]);
                }
            }
            UnetBlock::Middle => (inputs, transformers) = (vec![width; 2], 1),
            UnetBlock::Up(index) => {
                inputs.insert(0, input.channels);
                for (channels, skip) in inputs.iter_mut().zip(unet.skips(block).iter().rev()) {
                    *channels += skip.channels;
                }
                if level.attends_up {
                    transformers = inputs.len();
                }
                if index > 0 {
                    self.affine(format!("{prefix}.upsamplers.0.conv"), &[width, width, 3, 3]);
                } else {
                    self.affine("conv_norm_out", &[width]);
                    self.affine("conv_out", &[unet.latent_channels, width, 3, 3]);
                }
            }
        }
        for (layer, inputs) in inputs.into_iter().enumerate() {
            self.resnet(&format!("{prefix}.resnets.{layer}"), inputs, width, Some(unet.time_width));
        }
        for layer in 0..transformers {
            self.transformer(&format!("{prefix}.attentions.{layer}"), unet, level);
        }
    }

    fn vae(&mut self, vae: &Vae) {
        let (latent, mut inputs) = (vae.unscaling.len(), vae.widths[0]);
        self.affine("post_quant_conv", &[latent, latent, 1, 1]);
        self.affine("decoder.conv_in", &[inputs, latent, 3, 3]);
        for layer in 0..2 {
            self.resnet(&format!("decoder.mid_block.resnets.{layer}"), inputs, inputs, None);
        }
        self.affine("decoder.mid_block.attentions.0.group_norm", &[inputs]);
        for projection in ["to_q", "to_k", "to_v", "to_out.0"] {
            self.affine(format!("decoder.mid_block.attentions.0.{projection}"), &[inputs, inputs]);
        }
        for (index, &width) in vae.widths.iter().enumerate() {
            let prefix = format!("decoder.up_blocks.{index}");
            for layer in 0..vae.layers {
                self.resnet(&format!("{prefix}.resnets.{layer}"), inputs, width, None);
                inputs = width;
            }
            if index + 1 < vae.widths.len() {
                self.affine(format!("{prefix}.upsamplers.0.conv"), &[width, width, 3, 3]);
            }
        }
        self.affine("decoder.conv_norm_out", &[inputs]);
        self.affine("decoder.conv_out", &[3, inputs, 3, 3]);
    }
}

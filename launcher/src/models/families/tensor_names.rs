//! Each tensor's names in a checkpoint.

use crynux_protocol::description::{Description, Join, Part, TensorId, TensorSpec};

use super::tensor_source::{TensorSource, fused};

#[derive(Debug)]
pub struct TensorNames {
    /// The prefixes of every name but `lm_head`, the usual one first.
    prefixes: &'static [&'static str],
    layers: &'static str,
    /// Each part's names, the usual one first. `#` stands for an expert's index.
    parts: &'static [(Part, &'static str)],
}

/// A family's names, applied to one model.
pub struct TensorLocator<'a> {
    names: &'a TensorNames,
    model: &'a Description,
    /// The vision tower's tensor names, indexed by `TensorId::item`.
    tower: Vec<String>,
}

pub const LLAMA: TensorNames = TensorNames {
    prefixes: &["model.", ""],
    layers: "layers",
    parts: &[
        (Part::Embedding, "embed_tokens"),
        (Part::AttentionNorm, "input_layernorm"),
        (Part::Query, "self_attn.q_proj"),
        (Part::Key, "self_attn.k_proj"),
        (Part::Value, "self_attn.v_proj"),
        (Part::QueryNorm, "self_attn.q_norm"),
        (Part::KeyNorm, "self_attn.k_norm"),
        (Part::Sinks, "self_attn.sinks"),
        (Part::AttentionOutput, "self_attn.o_proj"),
        (Part::LinearGate, "linear_attn.in_proj_z"),
        (Part::Beta, "linear_attn.in_proj_b"),
        (Part::TimeStep, "linear_attn.in_proj_a"),
        (Part::LinearInputs, "linear_attn.in_proj_qkvz"),
        (Part::BetaTimeStep, "linear_attn.in_proj_ba"),
        (Part::TimeStepBias, "linear_attn.dt_bias"),
        (Part::Decay, "linear_attn.A_log"),
        (Part::LinearNorm, "linear_attn.norm"),
        (Part::LinearOutput, "linear_attn.out_proj"),
        (Part::AttentionResultNorm, "post_attention_layernorm"),
        (Part::MlpNorm, "post_attention_layernorm"),
        (Part::Gate, "mlp.gate_proj"),
        (Part::Up, "mlp.up_proj"),
        (Part::Down, "mlp.down_proj"),
        (Part::Router, "mlp.gate"),
        (Part::Router, "block_sparse_moe.gate"),
        (Part::Router, "mlp.router"),
        (Part::Router, "router.proj"),
        (Part::RouterNorm, "router.scale"),
        (Part::ChoiceBias, "mlp.gate.e_score_correction_bias"),
        (Part::ExpertScales, "router.per_expert_scale"),
        (Part::ExpertNorm, "pre_feedforward_layernorm_2"),
        (Part::ExpertGate, "mlp.experts.#.gate_proj"),
        (Part::ExpertGate, "block_sparse_moe.experts.#.w1"),
        (Part::ExpertUp, "mlp.experts.#.up_proj"),
        (Part::ExpertUp, "block_sparse_moe.experts.#.w3"),
        (Part::ExpertDown, "mlp.experts.#.down_proj"),
        (Part::ExpertDown, "block_sparse_moe.experts.#.w2"),
        (Part::SharedGate, "mlp.shared_expert_gate"),
        (Part::SharedResultNorm, "post_feedforward_layernorm_1"),
        (Part::ExpertResultNorm, "post_feedforward_layernorm_2"),
        (Part::MlpResultNorm, "post_feedforward_layernorm"),
        (Part::OutputScale, "layer_scalar"),
        (Part::FinalNorm, "norm"),
        (Part::EmbeddingNorm, "pre_fc_norm_embedding"),
        (Part::HiddenNorm, "pre_fc_norm_hidden"),
        (Part::InputProjection, "fc"),
    ],
};

/// The names of a language model inside a vision-language model.
pub const NESTED: TensorNames = TensorNames {
    prefixes: &[
        "model.language_model.",
        "language_model.model.",
        "model.text_model.",
        "model.",
        "",
    ],
    ..LLAMA
};

/// The names of Qwen3.5's prediction head.
pub const PREDICTION_HEAD: TensorNames = TensorNames {
    prefixes: &["mtp.", "model.mtp.", "model.language_model.mtp.", "language_model.mtp."],
    ..LLAMA
};

pub const GPT2: TensorNames = TensorNames {
    prefixes: &["transformer.", ""],
    layers: "h",
    parts: &[
        (Part::Embedding, "wte"),
        (Part::PositionEmbedding, "wpe"),
        (Part::AttentionNorm, "ln_1"),
        (Part::QueryKeyValue, "attn.c_attn"),
        (Part::AttentionOutput, "attn.c_proj"),
        (Part::MlpNorm, "ln_2"),
        (Part::Up, "mlp.c_fc"),
        (Part::Down, "mlp.c_proj"),
        (Part::FinalNorm, "ln_f"),
    ],
};

impl TensorNames {
    /// Whether a stored tensor's name has one of the prefixes.
    pub fn covers(&self, name: &str) -> bool {
        self.prefixes.iter().any(|prefix| name.starts_with(prefix))
    }

    pub fn of<'a>(&'a self, model: &'a Description) -> TensorLocator<'a> {
        let tower = model.vision.iter().flat_map(|vision| vision.tensors());
        TensorLocator { names: self, model, tower: tower.map(|(name, _)| name).collect() }
    }
}

impl TensorLocator<'_> {
    /// Every source that transformers accepts, the usual one first. There is at least one.
    pub fn sources(&self, tensor: &TensorSpec) -> Vec<TensorSource> {
        let Self { names, model, tower } = self;
        let TensorId { layer, part, item, .. } = tensor.id;
        let whole = |name: String| TensorSource::whole(name, tensor);
        let (prefixes, sources) = match part {
            Part::Head => {
                let prefixes = vec!["", names.prefixes[0], "language_model."];
                (prefixes, vec![whole("lm_head.weight".into())])
            }
            Part::Vision => {
                // transformers has since dropped a level from the names of Gemma 3's tower.
                let (name, level) = (&tower[item], "tower.vision_model.");
                let shorter = name.contains(level).then(|| name.replace(level, "tower."));
                (vec!["model.", ""], [name.clone()].into_iter().chain(shorter).map(whole).collect())
            }
            _ => {
                let unfused = self.unfused_names(tensor.id).map(whole);
                let mut sources = match fused(model, tensor) {
                    // gpt-oss is published with no other layout.
                    Some(stack) if stack.is_interleaved => {
                        [stack].into_iter().chain(unfused).collect()
                    }
                    Some(stack) if part.is_of_expert() => unfused.chain([stack]).collect(),
                    Some(fused) => vec![fused],
                    None => unfused.collect(),
                };
                let join = layer.and_then(|layer| model.layers[layer].experts()?.join());
                if part.is_of_expert() && join == Some(Join::Normed) {
                    sources = beside_mlp(&sources);
                }
                (names.prefixes.to_vec(), sources)
            }
        };
        let layer = layer.map_or(String::new(), |layer| format!("{}.{layer}.", names.layers));
        let under = |prefix| {
            let layer = &layer;
            sources.iter().map(move |it| it.renamed(format!("{prefix}{layer}{}", it.name)))
        };
        prefixes.into_iter().flat_map(under).collect()
    }

    fn unfused_names(&self, id: TensorId) -> impl Iterator<Item = String> {
        use Part::*;
        let layer = id.layer.map(|layer| &self.model.layers[layer]);
        let has_result_norms = layer.is_some_and(|layer| layer.has_result_norms);
        let mlp = match layer.and_then(|layer| layer.experts()?.join()) {
            Some(Join::Gated) => "mlp.shared_expert.",
            Some(Join::Added) => "mlp.shared_experts.",
            Some(Join::Normed) | None => "mlp.",
        };
        let kind = if id.bias { "bias" } else { "weight" };
        let names = self.names.parts.iter().filter(move |(part, _)| *part == id.part);
        names.map(move |&(part, name)| match part {
            // These are parameters of a larger module.
            TimeStepBias | Decay | Sinks | OutputScale => name.into(),
            RouterNorm | ChoiceBias | ExpertScales => name.into(),
            MlpNorm if has_result_norms => "pre_feedforward_layernorm.weight".into(),
            Gate | Up | Down => format!("{}.{kind}", name.replace("mlp.", mlp)),
            _ => format!("{}.{kind}", name.replace('#', &id.item.to_string())),
        })
    }
}

/// Gemma's experts are no part of its MLP. Some quantisers put them in a module of their own.
fn beside_mlp(sources: &[TensorSource]) -> Vec<TensorSource> {
    let moved = |module: &'static str| {
        let rename = move |it: &TensorSource| {
            Some(it.renamed(format!("{module}{}", it.name.strip_prefix("mlp.")?)))
        };
        sources.iter().filter_map(rename)
    };
    moved("").chain(moved("moe.")).collect()
}

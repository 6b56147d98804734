//! Each tensor's name in a checkpoint, and its offset if it is fused into a larger tensor.

use crynux_protocol::description::{Description, Join, Layout, Part, TensorId, TensorSpec};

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

/// One way in which a tensor may be stored.
pub struct TensorSource {
    pub name: String,
    /// The shape of the stored tensor, which is larger if it is fused.
    pub shape: Vec<usize>,
    /// Where our tensor starts within the stored one.
    pub element_offset: u64,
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
        let whole =
            |name: String| TensorSource { name, shape: tensor.shape.clone(), element_offset: 0 };
        let (prefixes, sources) = match part {
            Part::Head => {
                let prefixes = vec!["", names.prefixes[0], "language_model."];
                (prefixes, vec![whole("lm_head.weight".into())])
            }
            Part::Vision => (vec!["model.", ""], vec![whole(tower[item].clone())]),
            _ => {
                let unfused = self.unfused_names(tensor.id).map(whole);
                let sources = match (fused(model, tensor), part) {
                    (Some(stack), Part::ExpertGate | Part::ExpertUp | Part::ExpertDown) => {
                        unfused.chain([stack]).collect()
                    }
                    (Some(fused), _) => vec![fused],
                    (None, _) => unfused.collect(),
                };
                (names.prefixes.to_vec(), sources)
            }
        };
        let layer = layer.map_or(String::new(), |layer| format!("{}.{layer}.", names.layers));
        let under = |prefix| {
            let layer = &layer;
            sources.iter().map(move |TensorSource { name, shape, element_offset }| TensorSource {
                name: format!("{prefix}{layer}{name}"),
                shape: shape.clone(),
                element_offset: *element_offset,
            })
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

/// The tensor as a range of rows in a fused one, such as `qkv_proj`.
fn fused(model: &Description, tensor: &TensorSpec) -> Option<TensorSource> {
    use Part::*;
    let (part, rows, columns) = (tensor.id.part, tensor.shape[0], tensor.columns());
    let layer = &model.layers[tensor.id.layer.filter(|_| !tensor.id.bias)?];
    let projections = layer.mixer.projection_sizes();
    let is_fused = model.layout == Layout::Joined;
    let (name, parts, sizes): (_, &[_], &[_]) = match part {
        Query | Key | Value if is_fused => {
            ("self_attn.qkv_proj.weight", &[Query, Key, Value], &projections)
        }
        Gate | Up if is_fused => ("mlp.gate_up_proj.weight", &[Gate, Up], &[rows, rows]),
        LinearQuery | LinearKey | LinearValue => {
            ("linear_attn.in_proj_qkv.weight", &[LinearQuery, LinearKey, LinearValue], &projections)
        }
        QueryConv | KeyConv | ValueConv => {
            ("linear_attn.conv1d.weight", &[QueryConv, KeyConv, ValueConv], &projections)
        }
        ExpertGate | ExpertUp => {
            ("mlp.experts.gate_up_proj", &[ExpertGate, ExpertUp], &[rows, rows])
        }
        ExpertDown => ("mlp.experts.down_proj", &[ExpertDown], &[rows]),
        _ => return None,
    };
    // Gemma's experts lie beside its MLP.
    let is_beside = part.is_of_expert() && layer.experts()?.join() == Some(Join::Normed);
    let name = if is_beside { name.trim_start_matches("mlp.") } else { name };
    let total: usize = sizes.iter().sum();
    let before: usize = sizes[..parts.iter().position(|&other| other == part)?].iter().sum();
    let shape = match part {
        QueryConv | KeyConv | ValueConv => vec![total, 1, columns],
        ExpertGate | ExpertUp | ExpertDown => vec![layer.experts()?.count, total, columns],
        _ => vec![total, columns],
    };
    let element_offset = (tensor.id.item * total + before) as u64 * columns as u64;
    Some(TensorSource { name: name.into(), shape, element_offset })
}

//! Each tensor's name in a GGUF file, and its rows if it is fused into a larger tensor.

use crynux_protocol::description::{Description, Join, Layer, Layout, Part, TensorId, TensorSpec};

/// One way in which a tensor may be stored.
pub struct StoredAs {
    pub name: String,
    /// The shape of the stored tensor, which is larger if it is fused.
    pub shape: Vec<usize>,
    /// Where our tensor starts within the stored one.
    pub first_row: usize,
}

/// The usual way comes first, and there is at least one. The model's layers are the file's blocks
/// from `first_block` on, and all of a prediction head lies in one block.
pub fn ways_to_store(
    model: &Description,
    first_block: usize,
    tensor: &TensorSpec,
) -> Vec<StoredAs> {
    use Part::*;
    let TensorId { layer, part, bias, item } = tensor.id;
    let block = layer.map(|layer| &model.layers[layer]);
    let experts = block.and_then(Layer::experts);
    let mut shape = tensor.shape.clone();
    if model.is_transposed(tensor) {
        shape.reverse();
    }
    let full_name = |name: &str| {
        let layer = match layer {
            Some(layer) => format!("blk.{}.", first_block + layer),
            None if model.is_prediction_head => format!("blk.{first_block}.nextn."),
            None => String::new(),
        };
        match part {
            Decay => format!("{layer}{name}"),
            RouterNorm | ExpertScales => format!("{layer}{name}.scale"),
            _ if bias || matches!(part, TimeStepBias | ChoiceBias) => format!("{layer}{name}.bias"),
            _ => format!("{layer}{name}.weight"),
        }
    };
    let whole = |name: &str| StoredAs { name: full_name(name), shape: shape.clone(), first_row: 0 };
    // The tensor is member `index` of those with these numbers of rows, for each expert if any.
    let fused = |name: &str, sizes: &[usize], index: usize| {
        let (total, before) = (sizes.iter().sum(), sizes[..index].iter().sum::<usize>());
        let experts = experts.filter(|_| part.is_of_expert()).map(|experts| experts.count);
        let shape = experts.into_iter().chain([total]).chain(shape[1..].iter().copied()).collect();
        StoredAs { name: full_name(name), shape, first_row: item * total + before }
    };
    let index_in = |parts: [Part; 3]| parts.iter().take_while(|&&other| other != part).count();

    let rows = shape[0];
    let [queries, keys, values] = block.map_or([0; 3], |block| block.mixer.projection_sizes());
    let is_shared = experts.is_some_and(|experts| experts.join() != Some(Join::Normed));
    let name = plain_name(model, part);
    match part {
        Query | Key | Value => {
            let joined = fused("attn_qkv", &[queries, keys, keys], index_in([Query, Key, Value]));
            match model.layout {
                Layout::Joined => vec![joined, whole(name)],
                _ => vec![whole(name), joined],
            }
        }
        Gate | Up if model.layout == Layout::Joined => {
            vec![fused("ffn_up", &[rows, rows], usize::from(part == Up))]
        }
        Gate | Up | Down if is_shared => vec![whole(&format!("{name}_shexp"))],
        ExpertGate | ExpertUp | ExpertDown => {
            // The earliest files of Mixtral have a tensor for each expert.
            let mut ways =
                vec![fused(&format!("{name}_exps"), &[rows], 0), whole(&format!("{name}.{item}"))];
            if part != ExpertDown {
                ways.push(fused("ffn_gate_up_exps", &[rows, rows], usize::from(part == ExpertUp)));
            }
            ways
        }
        LinearQuery | LinearKey | LinearValue | LinearGate => {
            let index = index_in([LinearQuery, LinearKey, LinearValue]);
            let sizes = [keys, keys, values, values];
            let apart =
                if part == LinearGate { whole(name) } else { fused(name, &sizes[..3], index) };
            vec![apart, fused("attn_qkv_gate", &sizes, index)]
        }
        QueryConv | KeyConv | ValueConv => {
            vec![fused(name, &[keys, keys, values], index_in([QueryConv, KeyConv, ValueConv]))]
        }
        Beta | TimeStep => {
            vec![whole(name), fused("ssm_beta_alpha", &[rows, rows], usize::from(part == TimeStep))]
        }
        MlpNorm if block.is_some_and(|block| !block.has_result_norms) => {
            vec![whole(name), whole("post_attention_norm")]
        }
        _ => vec![whole(name)],
    }
}

fn plain_name(model: &Description, part: Part) -> &'static str {
    use Part::*;
    match part {
        Embedding => "token_embd",
        PositionEmbedding => "position_embd",
        AttentionNorm => "attn_norm",
        Query => "attn_q",
        Key => "attn_k",
        Value => "attn_v",
        QueryKeyValue | LinearQuery | LinearKey | LinearValue => "attn_qkv",
        QueryNorm => "attn_q_norm",
        KeyNorm => "attn_k_norm",
        Sinks => "attn_sinks",
        AttentionOutput => "attn_output",
        QueryConv | KeyConv | ValueConv => "ssm_conv1d",
        LinearGate => "attn_gate",
        Beta => "ssm_beta",
        TimeStep => "ssm_alpha",
        LinearInputs => "ssm_in",
        BetaTimeStep => "ssm_ba",
        TimeStepBias => "ssm_dt",
        Decay => "ssm_a",
        LinearNorm => "ssm_norm",
        LinearOutput => "ssm_out",
        AttentionResultNorm => "post_attention_norm",
        MlpNorm => "ffn_norm",
        Gate | ExpertGate => "ffn_gate",
        Up | ExpertUp => "ffn_up",
        Down | ExpertDown => "ffn_down",
        Router | RouterNorm => "ffn_gate_inp",
        ChoiceBias => "exp_probs_b",
        ExpertScales => "ffn_down_exps",
        ExpertNorm => "pre_ffw_norm_2",
        SharedResultNorm => "post_ffw_norm_1",
        ExpertResultNorm => "post_ffw_norm_2",
        OutputScale => "layer_output_scale",
        SharedGate => "ffn_gate_inp_shexp",
        MlpResultNorm => "post_ffw_norm",
        FinalNorm if model.is_prediction_head => "shared_head_norm",
        FinalNorm => "output_norm",
        EmbeddingNorm => "enorm",
        HiddenNorm => "hnorm",
        InputProjection => "eh_proj",
        Head => "output",
        Vision | Pipeline => unreachable!("a GGUF model is only a decoder"),
    }
}

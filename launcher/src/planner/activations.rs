//! The activation memory that a prefill takes for each of its tokens.

use crynux_protocol::description::{Activation, Description};
use crynux_protocol::plan::RankPlan;

use super::cost::FLOAT32;

/// The chunk length of the chunked delta rule, in positions.
const CHUNK: usize = 64;

/// Peak bytes per token under `reference`: the tensors that last through a layer, plus those of its
/// largest block.
pub fn reference(model: &Description, rank_plan: &RankPlan, element_bytes: u64) -> u64 {
    let hidden = model.hidden as u64;
    let queries = (rank_plan.heads.len() * model.head_dim) as u64;
    let keys = (rank_plan.kv_heads.len() * model.head_dim) as u64;

    // The stage's input, the residual, a block's input and its output; cosines and sines.
    let persistent = 4 * hidden * element_bytes + 2 * model.head_dim as u64 * FLOAT32;
    let norm = 3 * hidden * FLOAT32;
    // RoPE holds its input, two products and their sum. A mask makes KV heads repeat.
    let head_norm = if model.qk_norm { 2 * queries * FLOAT32 } else { 0 };
    let gates = if model.gated_attention { 3 * queries } else { 0 };
    let attention = (4 * queries + 3 * keys + gates) * element_bytes
        + head_norm.max(2 * queries * element_bytes);
    // Float32 copies and products of each head's inputs, and four matrices for each chunk.
    let linear = model.linear_attention.map_or(0, |linear| {
        let each = 8 * linear.key_dim + 7 * linear.value_dim + 4 * CHUNK;
        (rank_plan.linear_heads.len() * each) as u64 * FLOAT32
    });
    let copies = 3 + u64::from(model.activation == Activation::GeluNew);
    let mlp = copies * rank_plan.intermediate.len() as u64 * element_bytes;

    // Each chosen expert holds its input, its intermediate values and its output, which is weighted
    // and put back in order.
    let experts = model.experts.map_or(0, |experts| {
        let inner = 4 * rank_plan.expert_intermediate.len() as u64 * element_bytes;
        let each = inner + hidden * (2 * element_bytes + 2 * FLOAT32);
        experts.active as u64 * each + 3 * experts.count as u64 * FLOAT32
    });

    persistent + norm.max(attention).max(linear).max(mlp).max(experts)
}

/// Peak bytes per token under `invariant`, where every rank holds each block's whole output.
pub fn invariant(
    model: &Description,
    group: &[RankPlan],
    rank_plan: &RankPlan,
    element_bytes: u64,
) -> u64 {
    // The rank's part, all parts padded to the widest, and their copy without the padding.
    let all_gathered = |columns: &dyn Fn(&RankPlan) -> usize| {
        let widest = group.iter().map(columns).max().unwrap_or_default();
        let total: usize = group.iter().map(columns).sum();
        let gathered = if group.len() > 1 { (group.len() + 1) * widest } else { 0 };
        (gathered + total) as u64 * element_bytes
    };
    // A matmul's output may be held in float32 before it is rounded.
    let matmul_output = |columns: usize| columns as u64 * (FLOAT32 + element_bytes);

    let persistent =
        3 * model.hidden as u64 * element_bytes + all_gathered(&|rank| rank.hidden.len());
    let queries = (1 + usize::from(model.gated_attention)) * rank_plan.heads.len();
    let attention = matmul_output((queries + 2 * rank_plan.kv_heads.len()) * model.head_dim)
        + all_gathered(&|rank| rank.heads.len() * model.head_dim);
    let mlp = matmul_output((1 + usize::from(model.gated_mlp)) * rank_plan.intermediate.len())
        + all_gathered(&|rank| rank.intermediate.len());
    let linear = model.linear_attention.map_or(0, |linear| {
        let values = rank_plan.linear_heads.len() * (2 * linear.value_dim + 2);
        2 * matmul_output(2 * rank_plan.linear_key_heads.len() * linear.key_dim + values)
            + all_gathered(&|rank| rank.linear_heads.len() * linear.value_dim)
    });
    let experts = model.experts.map_or(0, |experts| {
        let each = matmul_output(2 * rank_plan.expert_intermediate.len() + rank_plan.hidden.len())
            + all_gathered(&|rank| rank.expert_intermediate.len());
        experts.active as u64 * each + matmul_output(experts.count)
    });
    persistent + attention.max(linear).max(mlp + experts)
}

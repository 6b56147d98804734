//! What the links and the cards' age change in a plan.

use crynux_protocol::description::DType;
use crynux_protocol::plan::{Mode, Numerics, Plan};

use super::fixtures::{consumer_cards, dense, invariant, with_attention};
use crate::devices::Machine;
use crate::planner::{ModeChoice, PlanOptions, assumed_link_speed, plan};

fn on_links(cards: usize, gb_per_s: f64, options: &PlanOptions) -> Plan {
    let links = Some(assumed_link_speed(gb_per_s * 1e9));
    plan(&dense(), DType::BFloat16, &Machine { links, ..consumer_cards(cards) }, options).unwrap()
}

fn of_architecture(architecture: u32) -> Machine {
    let mut machine = consumer_cards(1);
    machine.slots[0].architecture = Some(architecture);
    machine
}

#[test]
fn risers_get_a_device_map_and_full_slots_tensor_parallel_with_one_fingerprint() {
    for cards in [2, 4, 8] {
        let [slow, fast] = [0.8, 24.0].map(|speed| on_links(cards, speed, &invariant()));
        assert_eq!([slow.mode, fast.mode], [Mode::DeviceMap, Mode::TensorParallel], "{cards}");
        assert!(slow.reason.contains("slower on links of 0.8 GB/s"), "{}", slow.reason);
        assert_eq!(slow.fingerprint, fast.fingerprint);
    }
}

#[test]
fn the_links_change_neither_a_named_mode_nor_one_that_decides_the_bits() {
    let named = PlanOptions { mode: ModeChoice::TensorParallel, ..invariant() };
    for options in [named, PlanOptions::default()] {
        assert_eq!(on_links(2, 0.01, &options).mode, Mode::TensorParallel);
    }
}

#[test]
fn slow_links_cost_little_of_the_context() {
    // Three ranks share the heads evenly, while one of their stages has two layers of four.
    let mut model = with_attention(dense(), |it| (it.heads, it.kv_heads) = (48, 48));
    model.max_positions = 1 << 20;
    model.layers.truncate(4);
    let links = Some(assumed_link_speed(1e8));
    let machine = Machine { links, ..consumer_cards(3) };
    let plan = plan(&model, DType::BFloat16, &machine, &invariant()).unwrap();
    assert_eq!(plan.mode, Mode::TensorParallel);
    assert!(
        plan.reason.contains("faster on links of 0.1 GB/s, but has a context"),
        "{}",
        plan.reason
    );
}

#[test]
fn a_context_that_only_a_device_map_holds_gets_one() {
    // Every tensor-parallel rank holds the one KV head.
    let mut model = with_attention(dense(), |it| it.kv_heads = 1);
    model.max_positions = 1 << 22;
    let on_cards = |options| plan(&model, DType::BFloat16, &consumer_cards(2), &options);
    let stages = on_cards(PlanOptions { mode: ModeChoice::DeviceMap, ..invariant() }).unwrap();
    let asked = PlanOptions { context: Some(stages.context), ..invariant() };
    assert!(on_cards(PlanOptions { mode: ModeChoice::TensorParallel, ..asked.clone() }).is_err());
    let chosen = on_cards(asked).unwrap();
    assert_eq!((chosen.mode, chosen.context), (Mode::DeviceMap, stages.context));
}

#[test]
fn cards_before_ampere_default_to_reference_and_refuse_invariant() {
    let default = |card| PlanOptions::default().preferring_invariant(&of_architecture(card));
    assert_eq!(
        [75, 80].map(|it| default(it).numerics()),
        [Numerics::Reference, Numerics::Invariant]
    );
    let error = plan(&dense(), DType::Float16, &of_architecture(75), &invariant()).unwrap_err();
    assert!(error.to_string().contains("A card is sm_75"), "{error}");
}

#[test]
fn cards_before_ampere_leave_room_for_the_scores_of_a_full_context() {
    let plan_on =
        |card| plan(&dense(), DType::Float16, &of_architecture(card), &PlanOptions::default());
    let [old, new] = [75, 80].map(|card| plan_on(card).unwrap().context);
    let [heads, _] = dense().layers[0].mixer.heads();
    let scores = |context: usize| (heads * context * context * size_of::<f32>()) as u64;
    let free = consumer_cards(1).slots[0].free_bytes;
    assert!(2 * scores(old) < free / 2 && scores(new) > free, "{old} and {new}");
}

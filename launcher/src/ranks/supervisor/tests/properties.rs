//! Properties that hold for any order of events. The simulation itself asserts that no slot has two
//! processes, that each step is answered once and in order, and that every wait ends.

use std::time::Duration;

use crynux_protocol::failure::FailureKind;
use crynux_protocol::measure::MeasureRequest;
use crynux_protocol::plan::Mode;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::process::Condition;
use super::simulation::{SLOTS, Simulation};
use crate::devices::CardHealth;
use crate::ranks::host::HostEvent;
use crate::ranks::supervisor::{HaltReason, Phase};

#[derive(Clone, Debug)]
enum Event {
    Turns(usize),
    /// One rank runs, or has an event delivered, ahead of its turn.
    Work,
    Deliver,
    Step(usize),
    Measure,
    Deploy(Mode, usize),
    Signal(i32),
    SetCondition(Condition),
    Fail(FailureKind),
    Garble,
    /// A report that the slot has made before comes again.
    Echo(Index),
    Pause(u64),
    Card(CardHealth),
    Unkillable,
}

use Event::*;

fn mode() -> impl Strategy<Value = Mode> {
    select(vec![Mode::TensorParallel, Mode::DeviceMap])
}

fn routine() -> impl Strategy<Value = Event> {
    prop_oneof![
        6 => (1..60_usize).prop_map(Turns),
        2 => select(vec![Work, Deliver]),
        3 => select(vec![Step(0), Step(5), Measure]),
    ]
}

fn from_outside() -> impl Strategy<Value = Event> {
    prop_oneof![
        12 => routine(),
        3 => select(vec![Signal(libc::SIGKILL), SetCondition(Condition::Stopped)]),
        1 => (mode(), 1..=SLOTS).prop_map(|(mode, ranks)| Deploy(mode, ranks)),
    ]
}

fn anything() -> impl Strategy<Value = Event> {
    use FailureKind::*;
    let cards = vec![
        CardHealth::Lost("gone".into()),
        CardHealth::Unknown("silent".into()),
        CardHealth::Present { free_bytes: 0 },
    ];
    prop_oneof![
        30 => from_outside(),
        3 => select(vec![Signal(libc::SIGSEGV), SetCondition(Condition::Stalled), Garble]),
        4 => select(vec![Configuration, OutOfMemory, Collective, Corruption, Fault]).prop_map(Fail),
        3 => any::<Index>().prop_map(Echo),
        1 => (0..5000_u64).prop_map(Pause),
        1 => prop_oneof![select(cards).prop_map(Card), Just(Unkillable)],
    ]
}

fn events(of: impl Strategy<Value = Event>) -> impl Strategy<Value = Vec<(usize, Event)>> {
    vec((0..SLOTS, of), 0..60)
}

fn play(sim: &mut Simulation, events: &[(usize, Event)]) {
    for (slot, event) in events.iter().cloned() {
        let state = &mut sim.slots[slot];
        match event {
            Turns(count) => (0..count).for_each(|_| sim.turn()),
            Work => sim.work(slot),
            Deliver => sim.deliver(slot),
            Step(prompt_tokens) => drop(sim.step(prompt_tokens)),
            Measure if sim.supervisor.phase() == Phase::Serving => {
                sim.call(|supervisor, now| supervisor.measure(MeasureRequest::DeviceLimits, now));
            }
            Deploy(mode, ranks) => {
                sim.mode = mode;
                sim.deploy(ranks);
            }
            Signal(signal) => sim.end(slot, signal),
            SetCondition(condition) => sim.set_condition(slot, condition),
            Fail(kind) => sim.fail(slot, kind),
            Garble if state.process.is_some() => {
                state.events.push_back(HostEvent::ProtocolError("noise".into()));
            }
            Echo(index) if state.process.is_some() && !state.delivered.is_empty() => {
                state.events.push_back(HostEvent::Report(index.get(&state.delivered).clone()));
            }
            Pause(millis) => sim.pause(Duration::from_millis(millis)),
            Card(health) => state.card = health,
            Unkillable => state.is_unkillable = true,
            Measure | Garble | Echo(_) => {}
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn after_any_faults_it_serves_again_or_says_why_not(
        mode in mode(),
        has_served: bool,
        events in events(anything()),
    ) {
        let mut sim = Simulation::new(mode, 1000);
        prop_assert!(!has_served || sim.serves());
        play(&mut sim, &events);
        if !sim.serves() {
            let halt = sim.halt.unwrap();
            prop_assert!(!matches!(halt, HaltReason::RestartsSpent(_)), "a fault fed on itself: {halt}");
            let text = halt.to_string();
            prop_assert!(text.contains("rank") || text.contains("no slot is left"), "{text}");
        }
    }

    #[test]
    fn faults_from_outside_cost_no_task_and_no_card(mode in mode(), events in events(from_outside())) {
        let mut sim = Simulation::new(mode, 1000);
        play(&mut sim, &events);
        prop_assert!(sim.serves(), "{:?}", sim.halt);
        prop_assert_eq!(&sim.task_faults, &[]);
        prop_assert!((0..SLOTS).all(|slot| !sim.supervisor.is_lost(slot)));
    }

    #[test]
    fn survivors_of_one_fault_keep_their_process_and_shard(
        mode in mode(),
        before in vec((0..SLOTS, routine()), 0..8),
        victim in 0..SLOTS,
        fault in select(vec![Signal(libc::SIGKILL), SetCondition(Condition::Stopped)]),
    ) {
        let mut sim = Simulation::new(mode, 1);
        play(&mut sim, &before);
        play(&mut sim, &[(victim, fault)]);
        prop_assert!(sim.serves() && sim.serves(), "{:?}", sim.halt);
        for (index, slot) in sim.slots.iter().enumerate() {
            prop_assert_eq!(slot.spawns, 1 + usize::from(index == victim));
            prop_assert!(index == victim || slot.loads == 1);
        }
    }

    #[test]
    fn the_budget_bounds_the_restarts_of_a_rank_that_is_always_killed(
        mode in mode(),
        budget in 0..8_u32,
        victim in 0..SLOTS,
        lifetimes in vec(0..90_usize, 9),
    ) {
        let mut sim = Simulation::new(mode, budget);
        for turns in lifetimes {
            sim.run_until(|sim| sim.halt.is_some() || sim.slots[victim].process.is_some());
            play(&mut sim, &[(victim, Turns(turns)), (victim, Signal(libc::SIGKILL))]);
        }
        prop_assert!(matches!(sim.halt, Some(HaltReason::RestartsSpent(_))), "{:?}", sim.halt);
        prop_assert_eq!(sim.slots[victim].spawns, 1 + budget as usize);
    }
}

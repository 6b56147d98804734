//! What must hold whatever happens, and whenever. The world itself asserts that no slot has two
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
use super::simulation::{SLOTS, World};
use crate::devices::CardHealth;
use crate::ranks::host::HostEvent;
use crate::ranks::supervisor::{Halt, Phase};

#[derive(Clone, Debug)]
enum Happening {
    Turns(usize),
    /// One rank runs ahead of the schedule, or is heard ahead of it.
    Work,
    Deliver,
    Step(usize),
    Measure,
    Deploy(Mode, usize),
    Signal(i32),
    Afflict(Condition),
    Fail(FailureKind),
    Garble,
    /// A report that the slot has made before comes again.
    Echo(Index),
    Pause(u64),
    Card(CardHealth),
    Unkillable,
}

use Happening::*;

fn mode() -> impl Strategy<Value = Mode> {
    select(vec![Mode::TensorParallel, Mode::DeviceMap])
}

fn routine() -> impl Strategy<Value = Happening> {
    prop_oneof![
        6 => (1..60_usize).prop_map(Turns),
        2 => select(vec![Work, Deliver]),
        3 => select(vec![Step(0), Step(5), Measure]),
    ]
}

fn from_outside() -> impl Strategy<Value = Happening> {
    prop_oneof![
        12 => routine(),
        3 => select(vec![Signal(libc::SIGKILL), Afflict(Condition::Stopped)]),
        1 => (mode(), 1..=SLOTS).prop_map(|(mode, ranks)| Deploy(mode, ranks)),
    ]
}

fn anything() -> impl Strategy<Value = Happening> {
    use FailureKind::*;
    let cards = vec![
        CardHealth::Lost("gone".into()),
        CardHealth::Unknown("silent".into()),
        CardHealth::Present { free_bytes: 0 },
    ];
    prop_oneof![
        30 => from_outside(),
        3 => select(vec![Signal(libc::SIGSEGV), Afflict(Condition::Stalled), Garble]),
        4 => select(vec![Configuration, OutOfMemory, Collective, Corruption, Fault]).prop_map(Fail),
        3 => any::<Index>().prop_map(Echo),
        1 => (0..5000_u64).prop_map(Pause),
        1 => prop_oneof![select(cards).prop_map(Card), Just(Unkillable)],
    ]
}

fn story(of: impl Strategy<Value = Happening>) -> impl Strategy<Value = Vec<(usize, Happening)>> {
    vec((0..SLOTS, of), 0..60)
}

fn play(world: &mut World, story: &[(usize, Happening)]) {
    for (slot, happening) in story.iter().cloned() {
        let place = &mut world.slots[slot];
        match happening {
            Turns(count) => (0..count).for_each(|_| world.turn()),
            Work => world.work(slot),
            Deliver => world.deliver(slot),
            Step(prompt_tokens) => drop(world.step(prompt_tokens)),
            Measure if world.supervisor.phase() == Phase::Serving => {
                world.call(|supervisor, now| supervisor.measure(MeasureRequest::DeviceLimits, now));
            }
            Deploy(mode, ranks) => {
                world.mode = mode;
                world.deploy(ranks);
            }
            Signal(signal) => world.end(slot, signal),
            Afflict(condition) => world.afflict(slot, condition),
            Fail(kind) => world.fail(slot, kind),
            Garble if place.process.is_some() => {
                place.events.push_back(HostEvent::Garbled("noise".into()));
            }
            Echo(index) if place.process.is_some() && !place.delivered.is_empty() => {
                place.events.push_back(HostEvent::Report(index.get(&place.delivered).clone()));
            }
            Pause(millis) => world.pause(Duration::from_millis(millis)),
            Card(health) => place.card = health,
            Unkillable => place.is_unkillable = true,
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
        story in story(anything()),
    ) {
        let mut world = World::new(mode, 1000);
        prop_assert!(!has_served || world.serves());
        play(&mut world, &story);
        if !world.serves() {
            let halt = world.halt.unwrap();
            prop_assert!(!matches!(halt, Halt::RestartsSpent(_)), "a fault fed on itself: {halt}");
            let text = halt.to_string();
            prop_assert!(text.contains("rank") || text.contains("no slot is left"), "{text}");
        }
    }

    #[test]
    fn faults_from_outside_cost_no_task_and_no_card(mode in mode(), story in story(from_outside())) {
        let mut world = World::new(mode, 1000);
        play(&mut world, &story);
        prop_assert!(world.serves(), "{:?}", world.halt);
        prop_assert_eq!(&world.blamed, &[]);
        prop_assert!((0..SLOTS).all(|slot| !world.supervisor.is_lost(slot)));
    }

    #[test]
    fn survivors_of_one_fault_keep_their_process_and_shard(
        mode in mode(),
        before in vec((0..SLOTS, routine()), 0..8),
        victim in 0..SLOTS,
        fault in select(vec![Signal(libc::SIGKILL), Afflict(Condition::Stopped)]),
    ) {
        let mut world = World::new(mode, 1);
        play(&mut world, &before);
        play(&mut world, &[(victim, fault)]);
        prop_assert!(world.serves() && world.serves(), "{:?}", world.halt);
        for (index, slot) in world.slots.iter().enumerate() {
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
        let mut world = World::new(mode, budget);
        for turns in lifetimes {
            world.run_until(|world| world.halt.is_some() || world.slots[victim].process.is_some());
            play(&mut world, &[(victim, Turns(turns)), (victim, Signal(libc::SIGKILL))]);
        }
        prop_assert!(matches!(world.halt, Some(Halt::RestartsSpent(_))), "{:?}", world.halt);
        prop_assert_eq!(world.slots[victim].spawns, 1 + budget as usize);
    }
}

//! Careless clients, through the engine's API and two real ranks.

use std::sync::Arc;
use std::time::Duration;

use crynux_launch::devices::{DeviceKind, DeviceOptions, Machine};
use crynux_launch::engine::{Engine, EngineError, EngineOptions, Model, Task, TaskEvent};
use crynux_launch::models::ModelConfig;
use crynux_launch::planner::{ModeChoice, PlanOptions};
use crynux_protocol::description::DType;
use crynux_protocol::job::{Job, SamplingFilters, Token};
use crynux_protocol::weights::Weights;
use crynux_tests::rank_program;

use crate::stand_ins::{config, wait_until};

/// A task of this many tokens takes far longer than any test waits.
const CONTEXT: usize = 1 << 16;

struct Service {
    machine: Machine,
    engine: Engine,
}

impl Service {
    fn start() -> Self {
        let (ranks, threads) = (Some(2), Some(1));
        let devices =
            DeviceOptions { device: DeviceKind::Cpu, ranks, threads, ..Default::default() };
        let machine = Machine::discover(&devices).unwrap();
        let options = EngineOptions {
            exchange: Default::default(),
            step_timeout: Duration::from_secs(60),
            // A rank that went down would halt the engine, and so fail the test.
            max_restarts: 0,
            rank_program: rank_program().into(),
        };
        Self { engine: Engine::start(machine.clone(), &options), machine }
    }

    fn model(&self, mode: ModeChoice) -> Arc<Model> {
        let config = ModelConfig::from_json(config().as_object().unwrap()).unwrap();
        let options = PlanOptions { mode, context: Some(CONTEXT), ..Default::default() };
        Model::new(config.description, Weights::Random, DType::Float32, &self.machine, &options)
            .unwrap()
    }

    fn run(&self, model: &Arc<Model>, job: Job) -> Result<Vec<Token>, EngineError> {
        Ok(self.engine.submit(model, job)?.wait()?.rows.remove(0))
    }

    fn endless(&self, model: &Arc<Model>) -> Task {
        self.engine.submit(model, Job::greedy(vec![4], CONTEXT)).unwrap()
    }
}

fn short() -> Job {
    Job::greedy(vec![4, 5], 8)
}

#[test]
fn a_client_that_leaves_frees_the_ranks() {
    let service = Service::start();
    let [first, second] =
        [ModeChoice::TensorParallel, ModeChoice::DeviceMap].map(|mode| service.model(mode));
    // Another model is loaded only when no task before it is left, on any rank.
    for (busy, next) in [(&first, &second), (&second, &first)] {
        let mut streaming = service.endless(busy);
        assert!(matches!(streaming.next_event(), TaskEvent::Tokens(_)));
        // Some of these run, some wait for room, and the last waits for its model.
        let mut others: Vec<_> = (0..20).map(|_| service.endless(busy)).collect();
        others.push(service.endless(next));
        let last = service.engine.submit(next, short()).unwrap();
        let last_of_all = service.engine.submit(busy, short()).unwrap();
        drop((others, streaming));

        let waiter = std::thread::spawn(|| [last.wait(), last_of_all.wait()]);
        wait_until(|| waiter.is_finished());
        for outcome in waiter.join().unwrap() {
            assert_eq!(outcome.unwrap().rows[0].len(), 8);
        }
    }
}

#[test]
fn a_reader_that_stops_holds_up_nobody_and_misses_nothing() {
    let service = Service::start();
    let model = service.model(ModeChoice::TensorParallel);
    let job = Job::greedy(vec![4, 5], 100);
    let mut unread = service.engine.submit(&model, job.clone()).unwrap();
    let tokens = service.run(&model, job).unwrap();

    let mut streamed = Vec::new();
    while let TaskEvent::Tokens(step) = unread.next_event() {
        streamed.extend(step);
    }
    assert_eq!(streamed, tokens);
}

#[test]
fn a_bad_request_harms_no_rank() {
    let service = Service::start();
    let model = service.model(ModeChoice::TensorParallel);
    let greedy = service.run(&model, short()).unwrap();
    let (vocab, tokens) = (model.description().vocab, CONTEXT + 1);
    for (prompt, error) in [
        (vec![4, vocab as Token], EngineError::UnknownToken { token: vocab as Token, vocab }),
        (vec![Token::MAX], EngineError::UnknownToken { token: Token::MAX, vocab }),
        (vec![], EngineError::EmptyPrompt),
        (vec![4; tokens], EngineError::PromptTooLong { tokens, context: CONTEXT }),
    ] {
        assert_eq!(service.run(&model, Job::greedy(prompt, 8)), Err(error));
    }

    let at = |temperature| {
        let mut job = short();
        job.sampling.draw =
            Some(SamplingFilters { temperature: Some(temperature), ..SamplingFilters::default() });
        service.run(&model, job)
    };
    assert_eq!(at(1e-45), Err(EngineError::NotFinite));
    assert_eq!(at(1e-6), Ok(greedy));
}

//! Checks the links, and then runs one model split in a few ways, each on an engine of its own.

use crynux_protocol::description::{DType, Description};
use crynux_protocol::links::Transport;
use crynux_protocol::plan::Mode;
use crynux_protocol::weights::Weights;

use super::redaction::redact;
use super::report::{CardRow, RigReport, Run, Split, VERSION};
use crate::devices::{self, CardDetails, Machine};
use crate::engine::{Engine, EngineOptions, Model, TransportReport};
use crate::frontends::bench::{BenchError, Workload};
use crate::planner::{ModeChoice, PlanOptions, QuantizationReport};
use crate::ranks::install::Build;
use crate::ranks::supervisor::ExchangeChoice;

/// The tokens of the task whose logits are compared.
const DIGEST_TOKENS: usize = 16;
const ONE_RANK: Split = Split { ranks: 1, mode: Mode::DeviceMap, exchange: None };

pub struct RigBenchmark<'a> {
    pub name: String,
    pub description: Description,
    pub dtype: DType,
    pub machine: Machine,
    pub workload: Workload,
    pub plan: &'a PlanOptions,
    pub engine: &'a EngineOptions,
}

impl RigBenchmark<'_> {
    /// A failure is part of the report, since a broken machine's is worth sharing too.
    pub fn run(self) -> RigReport {
        let (mut skipped, mut failure, mut runs) = (Vec::new(), None, Vec::new());
        let mut fail = |what: String, error: BenchError| {
            skipped.push(redact(&format!("{what}: {error}")));
            if !matches!(error, BenchError::NoPlan(_)) {
                failure.get_or_insert(error);
            }
        };
        let (transports, splits) = match self.check_links() {
            Ok(transports) => (transports.clone(), self.splits(&transports)),
            Err(error) => {
                fail("checking the links".into(), error);
                (Vec::new(), vec![ONE_RANK])
            }
        };
        for split in splits {
            tracing::info!("measuring {split}");
            match self.measure(split, &transports) {
                Ok(run) => runs.push(run),
                Err(error) => fail(split.to_string(), error),
            }
        }
        let uuids =
            Vec::from_iter(devices::card_uuids(&self.machine.slots).into_iter().map(Into::into));
        let inspection = self.machine.is_cuda().then(|| devices::inspect(uuids).ok()).flatten();
        let (driver, cards, pairs) =
            inspection.map(|it| (it.driver.version, it.cards, it.links)).unwrap_or_default();
        RigReport {
            version: VERSION,
            build: format!("{} ({})", env!("CARGO_PKG_VERSION"), Build::current().id),
            driver,
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            device: self.machine.slots[0].name.clone(),
            shares_a_card: self.machine.shares_a_card(),
            cards: cards.into_iter().map(CardRow::from).collect(),
            pairs,
            transports,
            model: self.name,
            numerics: self.plan.numerics(),
            dtype: self.dtype,
            quantization: runs.first().map(|run| run.quantization.clone()).unwrap_or_default(),
            workload: self.workload,
            failure: failure.or_else(|| {
                skipped.last().filter(|_| runs.is_empty()).cloned().map(BenchError::NoPlan)
            }),
            runs_by_split: runs,
            skipped,
        }
    }

    fn check_links(&self) -> Result<Vec<TransportReport>, BenchError> {
        if !self.machine.is_cuda() || self.machine.slots.len() == 1 {
            return Ok(Vec::new());
        }
        tracing::info!("checking the links");
        let engine = Engine::start(self.machine.clone(), self.engine);
        let mut status = engine.check_links(&self.machine, self.plan.numerics())?;
        status
            .links
            .iter_mut()
            .for_each(|check| check.failure = check.failure.as_deref().map(redact));
        Ok(TransportReport::of_all(&status))
    }

    /// One rank, tensor parallel on the powers of two, and all ranks in each mode and over each
    /// transport that works. That is at most seven runs on eight cards.
    fn splits(&self, transports: &[TransportReport]) -> Vec<Split> {
        let all = self.machine.slots.len();
        let split = |ranks, mode, exchange| Split { ranks, mode, exchange };
        let mut splits = vec![ONE_RANK];
        let fewer = (2..all).filter(|ranks| ranks.is_power_of_two());
        splits.extend(fewer.map(|ranks| split(ranks, Mode::TensorParallel, None)));
        if all > 1 {
            let has_choice = self.plan.numerics().is_split_invariant();
            let working = transports.iter().filter(|it| has_choice && it.failure.is_none());
            let mut exchanges = Vec::from_iter(working.map(|it| Some(it.transport)));
            exchanges.resize(exchanges.len().max(1), None);
            splits.extend(exchanges.into_iter().map(|it| split(all, Mode::TensorParallel, it)));
            splits.push(split(all, Mode::DeviceMap, None));
        }
        splits
    }

    fn measure(&self, split: Split, transports: &[TransportReport]) -> Result<Run, BenchError> {
        let machine = Machine { slots: self.machine.slots[..split.ranks].to_vec(), ..self.machine };
        let mode = match split.mode {
            Mode::TensorParallel => ModeChoice::TensorParallel,
            Mode::DeviceMap => ModeChoice::DeviceMap,
        };
        let context =
            (self.workload.prompt_tokens + self.workload.new_tokens) as usize + DIGEST_TOKENS;
        let context = self.plan.context.or(Some(context.min(self.description.max_positions)));
        let options = PlanOptions { mode, context, ..self.plan.clone() };
        let model =
            Model::new(self.description.clone(), Weights::Random, self.dtype, &machine, &options)
                .map_err(|error| BenchError::NoPlan(error.to_string()))?;
        if model.plan().world_size() != split.ranks {
            return Err(BenchError::NoPlan(model.plan().reason.clone()));
        }
        self.workload.check(&model)?;
        let exchange = match split.exchange {
            None => self.engine.exchange,
            Some(Transport::Peer) => ExchangeChoice::Peer,
            Some(Transport::Host) => ExchangeChoice::Host,
            Some(Transport::Nccl) => ExchangeChoice::Nccl,
        };
        let engine = Engine::start(machine, &EngineOptions { exchange, ..self.engine.clone() });
        let unusable = transports.iter().filter(|it| it.failure.is_some());
        engine.avoid_transports(&[unusable.map(|it| it.transport).collect()]);
        let logits_sha256 = self.workload.digest(&engine, &model, DIGEST_TOKENS)?;
        let timing = self.workload.median_run(&engine, &model)?;
        Ok(Run {
            split,
            prefill_ms: timing.prefill_ms,
            decode_tokens_per_s: timing.tokens_per_s,
            logits_sha256,
            fingerprint: model.plan().fingerprint.clone(),
            quantization: QuantizationReport::new(&self.description, model.plan()),
        })
    }
}

impl From<CardDetails> for CardRow {
    fn from(card: CardDetails) -> Self {
        let CardDetails { index, name, total_mib, pcie, pcie_max, numa, power_limit_w, .. } = card;
        let numa_node = numa.and_then(|node| node.id);
        Self { index, name, total_mib, pcie, pcie_max, numa_node, power_limit_w }
    }
}

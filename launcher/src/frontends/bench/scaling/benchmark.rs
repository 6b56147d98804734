//! Measures each mode at each number of ranks, on an engine of its own.
//!
//! Every rank always works on batches of `--tasks`: tensor parallel runs that many, and a device
//! map or replicas that many for each stage or replica.

use std::sync::{Arc, mpsc};

use clap::ValueEnum;
use crynux_protocol::description::{DType, Description};
use crynux_protocol::measure::{StepKind, Timeline};
use crynux_protocol::message::Device;
use crynux_protocol::plan::Mode;
use crynux_protocol::weights::Weights;

use super::report::{PhaseStats, Point, ScalingMode, ScalingReport, Skipped, Straggler, VERSION};
use super::{analysis, time_split};
use crate::devices::Machine;
use crate::engine::{Engine, EngineDevices, EngineOptions, Model, RankStatus, SchedulerLimits};
use crate::frontends::bench::{BenchError, Workload, median};
use crate::planner::{ModeChoice, PlanOptions, RankCost, TpFallback};
use crate::util::units::count;

/// Beyond this many ranks only the powers of two are measured, and all of them together.
const MAX_EXHAUSTIVE_RANKS: usize = 8;

pub struct ScalingBenchmark<'a> {
    pub name: &'a str,
    pub description: Description,
    pub dtype: DType,
    pub devices: EngineDevices,
    pub workload: Workload,
    pub plan: &'a PlanOptions,
    pub engine: &'a EngineOptions,
}

/// A mode and a number of ranks, planned and ready to measure.
struct PlannedPoint {
    mode: ScalingMode,
    machine: Machine,
    model: Arc<Model>,
    /// Its tasks are those of all replicas together.
    workload: Workload,
}

impl ScalingBenchmark<'_> {
    /// With no `modes`, all are measured.
    pub fn run(&self, modes: &[ScalingMode]) -> Result<ScalingReport, BenchError> {
        let is_wanted = |mode: &ScalingMode| modes.is_empty() || modes.contains(mode);
        let all = self.devices.machine.slots.len();
        let is_measured = |&n: &usize| n <= MAX_EXHAUSTIVE_RANKS || n.is_power_of_two() || n == all;
        let (mut points, mut skipped, mut failure) = (Vec::<Point>::new(), Vec::new(), None);
        for ranks in (1..=all).filter(is_measured) {
            let modes: Vec<_> = match (ranks, points.is_empty()) {
                (1, _) => vec![ScalingMode::DeviceMap],
                (_, true) => vec![ScalingMode::TensorParallel, ScalingMode::DeviceMap],
                _ => ScalingMode::value_variants().iter().copied().filter(is_wanted).collect(),
            };
            for mode in modes {
                let planned = match self.plan_point(mode, ranks, points.first()) {
                    Ok(planned) => planned,
                    Err(reason) => {
                        skipped.push(Skipped { mode, ranks, reason });
                        continue;
                    }
                };
                tracing::info!("measuring {}: {mode}", count(ranks, "rank"));
                match self.measure(&planned, points.first()) {
                    Ok(point) => points.push(point),
                    // With no first point there is nothing to save.
                    Err(error) if points.is_empty() => return Err(error),
                    Err(error) => {
                        skipped.push(Skipped {
                            mode,
                            ranks,
                            reason: format!("it failed: {error}"),
                        });
                        failure.get_or_insert(error);
                    }
                }
            }
        }
        if points.is_empty() {
            return Err(BenchError::NoPlan(skipped.pop().map(|it| it.reason).unwrap_or_default()));
        }
        Ok(ScalingReport {
            version: VERSION,
            model: self.name.into(),
            device: self.devices.machine.slots[0].name.clone(),
            numerics: self.plan.numerics(),
            dtype: self.dtype,
            workload: self.workload,
            recommended: analysis::recommend(&points, self.workload),
            points,
            skipped,
            failure,
        })
    }

    /// Each replica has the `first` point's mode and size. An error says why the point is skipped.
    fn plan_point(
        &self,
        mode: ScalingMode,
        ranks: usize,
        first: Option<&Point>,
    ) -> Result<PlannedPoint, String> {
        let (replica_mode, size) = match (mode, first) {
            (ScalingMode::Replicas, Some(first)) => (first.mode, first.ranks),
            _ => (mode, ranks),
        };
        if !ranks.is_multiple_of(size) {
            return Err(format!("a replica needs {size} ranks"));
        }
        let slots = self.devices.machine.slots[..ranks].to_vec();
        let machine = Machine { slots, replicas: ranks / size, ..self.devices.machine };
        let (choice, wanted, stages) = match replica_mode {
            ScalingMode::TensorParallel => (ModeChoice::Auto, Mode::TensorParallel, 1),
            _ => (ModeChoice::DeviceMap, Mode::DeviceMap, size),
        };
        let options =
            PlanOptions { mode: choice, tp_fallback: TpFallback::DeviceMap, ..self.plan.clone() };
        let model =
            Model::new(self.description.clone(), Weights::Random, self.dtype, &machine, &options);
        let model = model.map_err(|error| error.to_string())?;
        if (model.plan().mode, model.plan().world_size()) != (wanted, size) {
            return Err(model.plan().reason.clone());
        }
        let most = SchedulerLimits::from(model.plan()).max_tasks() as u32;
        let tasks = (self.workload.tasks * stages as u32).min(most);
        Workload { tasks, ..self.workload }.check(&model).map_err(|error| error.to_string())?;
        let workload = Workload { tasks: tasks * machine.replicas as u32, ..self.workload };
        Ok(PlannedPoint { mode, machine, model, workload })
    }

    fn measure(&self, planned: &PlannedPoint, first: Option<&Point>) -> Result<Point, BenchError> {
        let PlannedPoint { mode, machine, model, workload } = planned;
        let devices = EngineDevices { machine: machine.clone(), ..self.devices.clone() };
        let engine = Engine::start(devices, self.engine);
        engine.preload(model);
        workload.run(&engine, model)?;
        let prefill_rate = workload.prefill_rate(&engine, model)?;
        let rates = (0..workload.runs).map(|_| Ok(workload.run(&engine, model)?.tokens_per_s));
        let decode_rate = median(rates.collect::<Result<_, BenchError>>()?);

        let split_time = || -> Result<_, BenchError> {
            let timelines = planned.timelines(&engine)?;
            let stats = |tokens_per_s, kind| {
                let groups = timelines.chunks(model.plan().world_size());
                let ranks = groups.flat_map(|group| time_split::split(group, kind)).collect();
                PhaseStats { tokens_per_s, ranks, ..PhaseStats::default() }
            };
            let phases =
                [stats(prefill_rate, StepKind::Prefill), stats(decode_rate, StepKind::Decode)];
            Ok((analysis::straggler(phases.each_ref(), &self.costs(planned)), phases))
        };
        let (mut slowest, mut phases) = split_time()?;
        // A busy machine can hold any rank up once.
        if let Some((suspect, _)) = slowest {
            (slowest, phases) = split_time()?;
            slowest = slowest.filter(|&(rank, _)| rank == suspect);
        }
        let ranks = engine.status()?.ranks;
        let straggler = slowest.and_then(|(rank, slowdown)| {
            Some(Straggler { rank, device: device_of(ranks.get(rank)?), slowdown })
        });
        let ([prefill, decode], options) = (phases, self.options(planned));
        let (ranks, tasks) = (machine.slots.len(), workload.tasks as usize);
        let mut point = Point { mode: *mode, ranks, tasks, options, prefill, decode, straggler };
        let first = first.unwrap_or(&point).clone();
        analysis::fill_efficiency(&mut point, &first, self.contention(planned).as_deref());
        Ok(point)
    }

    /// Each rank's planned work in a prefill and in a decode step.
    fn costs(&self, PlannedPoint { machine, model, .. }: &PlannedPoint) -> Vec<[f64; 2]> {
        let Workload { prompt_tokens, new_tokens, tasks, .. } = self.workload;
        let [batch, prompt, new] = [tasks, prompt_tokens, new_tokens].map(|it| it as usize);
        let costs = model.plan().ranks.iter().map(|rank| {
            let cost = RankCost::of(model.description(), model.plan(), rank, batch, prompt, new);
            [cost.prefill_flops, cost.step_bytes as f64]
        });
        Vec::from_iter(costs).repeat(machine.replicas)
    }

    fn options(&self, PlannedPoint { machine, model, .. }: &PlannedPoint) -> String {
        let (plan, ranks) = (model.plan(), machine.slots.len());
        let mode = match plan.mode {
            Mode::TensorParallel => "--mode tensor-parallel",
            Mode::DeviceMap => "--mode device-map",
        };
        let options = [
            // On several machines it would count each one's devices.
            self.devices.leader.is_none().then(|| format!("--ranks {ranks}")),
            (machine.replicas > 1).then(|| format!("--replicas {}", machine.replicas)),
            (plan.world_size() > 1).then(|| mode.into()),
        ];
        Vec::from_iter(options.into_iter().flatten()).join(" ")
    }

    /// Says which card or cores the ranks compete for, if any.
    fn contention(&self, PlannedPoint { machine, .. }: &PlannedPoint) -> Option<String> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        match machine.slots[0].device {
            Device::Cuda { .. } => {
                machine.shares_a_card().then(|| "the ranks share one card".into())
            }
            Device::Cpu { threads } => Some(threads * machine.slots.len())
                .filter(|&threads| threads > cores)
                .map(|threads| format!("{threads} threads share {}", count(cores, "core"))),
        }
    }
}

impl PlannedPoint {
    /// Records each slot's steps in extra runs, since recording would lower the measured rates.
    fn timelines(&self, engine: &Engine) -> Result<Vec<Vec<Timeline>>, BenchError> {
        let (sender, steps) = mpsc::channel();
        engine.set_timeline_observer(Some(Box::new(move |slot, step| {
            drop(sender.send((slot, step)))
        })));
        // The groups form anew, so they are cold again.
        self.workload.run(engine, &self.model)?;
        steps.try_iter().for_each(drop);
        // One prefill alone is too few to tell a slow rank from an unlucky one.
        self.workload.prefill_rate(engine, &self.model)?;
        self.workload.run(engine, &self.model)?;
        let mut timelines = vec![Vec::new(); self.machine.slots.len()];
        steps.try_iter().for_each(|(slot, step)| timelines[slot].push(step));
        Ok(timelines)
    }
}

fn device_of(RankStatus { device, machine, .. }: &RankStatus) -> String {
    let device = device.label();
    machine.as_ref().map_or(device.into(), |machine| format!("{device} on {machine}"))
}

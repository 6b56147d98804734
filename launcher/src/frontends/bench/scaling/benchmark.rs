//! Measures each arrangement of each number of ranks, on an engine of its own.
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

use super::report::{Arrangement, Pace, Point, ScalingReport, Skipped, Straggler, VERSION};
use super::{analysis, time_split};
use crate::devices::Machine;
use crate::engine::{Engine, EngineDevices, EngineOptions, MAX_RUNNING, Model, RankStatus};
use crate::frontends::bench::cost::Cost;
use crate::frontends::bench::{BenchError, Workload, median};
use crate::planner::{ModeChoice, PlanOptions, TpFallback};
use crate::util::units::count;

/// Beyond this many ranks only the powers of two are measured, and all of them together.
const EVERY_COUNT_UP_TO: usize = 8;

pub struct Study<'a> {
    pub name: &'a str,
    pub description: Description,
    pub dtype: DType,
    pub site: EngineDevices,
    pub workload: Workload,
    pub plan: &'a PlanOptions,
    pub engine: &'a EngineOptions,
}

/// An arrangement that has been planned.
struct Layout {
    mode: Arrangement,
    machine: Machine,
    model: Arc<Model>,
    /// With the tasks of all groups.
    workload: Workload,
}

impl Study<'_> {
    /// With no `modes`, all are measured.
    pub fn run(&self, modes: &[Arrangement]) -> Result<ScalingReport, BenchError> {
        let is_wanted = |mode: &Arrangement| modes.is_empty() || modes.contains(mode);
        let all = self.site.machine.slots.len();
        let is_measured = |&n: &usize| n <= EVERY_COUNT_UP_TO || n.is_power_of_two() || n == all;
        let (mut points, mut skipped, mut failure) = (Vec::<Point>::new(), Vec::new(), None);
        for ranks in (1..=all).filter(is_measured) {
            let modes: Vec<_> = match (ranks, points.is_empty()) {
                (1, _) => vec![Arrangement::DeviceMap],
                (_, true) => vec![Arrangement::TensorParallel, Arrangement::DeviceMap],
                _ => Arrangement::value_variants().iter().copied().filter(is_wanted).collect(),
            };
            for mode in modes {
                let layout = match self.lay_out(mode, ranks, points.first()) {
                    Ok(layout) => layout,
                    Err(reason) => {
                        skipped.push(Skipped { mode, ranks, reason });
                        continue;
                    }
                };
                tracing::info!("measuring {}: {mode}", count(ranks, "rank"));
                match self.measure(&layout, points.first()) {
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
            return Err(BenchError::Unplanned(
                skipped.pop().map(|it| it.reason).unwrap_or_default(),
            ));
        }
        Ok(ScalingReport {
            version: VERSION,
            model: self.name.into(),
            device: self.site.machine.slots[0].name.clone(),
            numerics: self.plan.numerics(),
            dtype: self.dtype,
            workload: self.workload,
            recommended: analysis::recommend(&points, self.workload),
            points,
            skipped,
            failure,
        })
    }

    /// A replica is what the `first` point is. The error says why it cannot be measured.
    fn lay_out(
        &self,
        mode: Arrangement,
        ranks: usize,
        first: Option<&Point>,
    ) -> Result<Layout, String> {
        let (within, size) = match (mode, first) {
            (Arrangement::Replicas, Some(first)) => (first.mode, first.ranks),
            _ => (mode, ranks),
        };
        if !ranks.is_multiple_of(size) {
            return Err(format!("a replica needs {size} ranks"));
        }
        let slots = self.site.machine.slots[..ranks].to_vec();
        let machine = Machine { slots, replicas: ranks / size, ..self.site.machine };
        let (choice, wanted, stages) = match within {
            Arrangement::TensorParallel => (ModeChoice::Auto, Mode::TensorParallel, 1),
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
        let tasks = (self.workload.tasks * stages as u32).min(MAX_RUNNING as u32);
        Workload { tasks, ..self.workload }.check(&model).map_err(|error| error.to_string())?;
        let workload = Workload { tasks: tasks * machine.replicas as u32, ..self.workload };
        Ok(Layout { mode, machine, model, workload })
    }

    fn measure(&self, layout: &Layout, first: Option<&Point>) -> Result<Point, BenchError> {
        let Layout { mode, machine, model, workload } = layout;
        let site = EngineDevices { machine: machine.clone(), leader: self.site.leader.clone() };
        let engine = Engine::start(site, self.engine);
        engine.preload(model);
        workload.run(&engine, model)?;
        let prefill_rate = workload.prefill_rate(&engine, model)?;
        let rates = (0..workload.runs).map(|_| Ok(workload.run(&engine, model)?.tokens_per_s));
        let decode_rate = median(rates.collect::<Result<_, BenchError>>()?);

        let split_time = || -> Result<_, BenchError> {
            let timelines = layout.timelines(&engine)?;
            let pace = |tokens_per_s, kind| {
                let groups = timelines.chunks(model.plan().world_size());
                let ranks = groups.flat_map(|group| time_split::split(group, kind)).collect();
                Pace { tokens_per_s, ranks, ..Pace::default() }
            };
            let paces =
                [pace(prefill_rate, StepKind::Prefill), pace(decode_rate, StepKind::Decode)];
            Ok((analysis::straggler(paces.each_ref(), &self.costs(layout)), paces))
        };
        let (mut slowest, mut paces) = split_time()?;
        // A busy machine can hold any rank up once.
        if let Some((suspect, _)) = slowest {
            (slowest, paces) = split_time()?;
            slowest = slowest.filter(|&(rank, _)| rank == suspect);
        }
        let ranks = engine.status()?.ranks;
        let straggler = slowest.and_then(|(rank, slowdown)| {
            Some(Straggler { rank, device: device_of(ranks.get(rank)?), slowdown })
        });
        let ([prefill, decode], options) = (paces, self.options(layout));
        let (ranks, tasks) = (machine.slots.len(), workload.tasks as usize);
        let mut point = Point { mode: *mode, ranks, tasks, options, prefill, decode, straggler };
        let first = first.unwrap_or(&point).clone();
        analysis::judge(&mut point, &first, self.crowding(layout).as_deref());
        Ok(point)
    }

    /// Each rank's planned work in a prefill and in a decode step.
    fn costs(&self, Layout { machine, model, .. }: &Layout) -> Vec<[f64; 2]> {
        let Workload { prompt_tokens, new_tokens, tasks, .. } = self.workload;
        let [batch, prompt, new] = [tasks, prompt_tokens, new_tokens].map(|it| it as usize);
        let costs = model.plan().ranks.iter().map(|rank| {
            let cost = Cost::of(model.description(), model.plan(), rank, batch, prompt, new);
            [cost.prefill_flops, cost.step_bytes as f64]
        });
        Vec::from_iter(costs).repeat(machine.replicas)
    }

    fn options(&self, Layout { machine, model, .. }: &Layout) -> String {
        let (plan, ranks) = (model.plan(), machine.slots.len());
        let mode = match plan.mode {
            Mode::TensorParallel => "--mode tensor-parallel",
            Mode::DeviceMap => "--mode device-map",
        };
        let options = [
            // On several machines it would count each one's devices.
            self.site.leader.is_none().then(|| format!("--ranks {ranks}")),
            (machine.replicas > 1).then(|| format!("--replicas {}", machine.replicas)),
            (plan.world_size() > 1).then(|| mode.into()),
        ];
        Vec::from_iter(options.into_iter().flatten()).join(" ")
    }

    /// What the ranks must take turns on, if anything.
    fn crowding(&self, Layout { machine, .. }: &Layout) -> Option<String> {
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

impl Layout {
    /// Each slot's steps in further runs. The rates are taken without this, which has a cost.
    fn timelines(&self, engine: &Engine) -> Result<Vec<Vec<Timeline>>, BenchError> {
        let (sender, steps) = mpsc::channel();
        engine.observe(Some(Box::new(move |slot, step| drop(sender.send((slot, step))))));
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

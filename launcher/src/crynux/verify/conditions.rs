//! Everything but the task that decides whether our bytes are the stock worker's.

use crynux_protocol::message::Device;
use crynux_protocol::plan::{Mode, Plan};
use serde::{Deserialize, Serialize};

use super::installation::{self, Libtorch};
use crate::crynux::task::ModelKey;
use crate::devices::{Machine, Slot};
use crate::engine::{EngineError, EngineOptions};
use crate::imagegen::ImageModel;
use crate::planner::{PlanOptions, TpFallback};
use crate::ranks::host::NcclSettings;
use crate::ranks::supervisor::HaltReason;
use crate::text::llm::Llm;
use crate::util::digests::UnreadableFile;

/// A pass holds for exactly these conditions. They are text, so that a person can read the records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Conditions {
    /// In lower case, as the network names it.
    pub model: String,
    pub files: String,
    /// With bitsandbytes' settings, if there are any.
    pub dtype: String,
    /// What the stock worker is told to prefer.
    pub executor: String,
    /// The mode that this model then gets, with the GPUs if their ring order changes the result.
    pub mode: String,
    /// The GPUs in order, since NCCL's ring follows that order.
    pub cards: String,
    pub driver: String,
    /// NCCL's, cuBLAS's and libtorch's variables and files.
    pub settings: String,
    /// With bitsandbytes, for a model that it quantises.
    pub libtorch: String,
    pub build: String,
    pub stock_version: String,
}

/// Where and how models run, and beside which stock worker.
#[derive(Clone, Copy)]
pub struct RunContext<'a> {
    pub machine: &'a Machine,
    pub plan: &'a PlanOptions,
    pub engine: &'a EngineOptions,
    pub stock_version: &'a str,
}

impl Conditions {
    /// The conditions under which `llm`, opened for `key`, would run now. It touches no GPU, and
    /// after the first call reads only files that have changed.
    pub fn of_llm(key: &ModelKey, llm: &Llm, context: RunContext) -> Result<Self, UnreadableFile> {
        let mut files = llm.files.digest()?;
        if let Some(commit) = key.revision.as_ref().filter(|_| key.release.loads_by_commit) {
            files += &format!(" at {commit}");
        }
        let executor = executor(context.plan, context.machine);
        let mut conditions = Self::new(&key.name, files, llm.model.plan(), executor, context)?;
        if let Some(settings) = llm.model.description().bitsandbytes {
            let libtorch = Libtorch::loaded_by(&context.engine.rank_program.path())?;
            conditions.dtype += &format!(" with {settings}");
            conditions.libtorch += &format!(" and {}", libtorch.bitsandbytes(context.machine)?);
        }
        Ok(conditions)
    }

    /// The conditions of an image pipeline, which the stock worker runs alike under either
    /// executor.
    pub fn of_pipeline(
        image_model: &ImageModel,
        context: RunContext,
    ) -> Result<Self, UnreadableFile> {
        let (files, model) = (image_model.files.digest()?, &image_model.model);
        Self::new(&image_model.config.spec.base, files, model.plan(), "classic", context)
    }

    fn new(
        model: &str,
        files: String,
        plan: &Plan,
        executor: &str,
        RunContext { machine, engine, stock_version, .. }: RunContext,
    ) -> Result<Self, UnreadableFile> {
        let rank_program = engine.rank_program.path();
        Ok(Self {
            model: model.to_lowercase(),
            files,
            dtype: plan.dtype.to_string(),
            executor: executor.into(),
            mode: mode(plan, machine),
            cards: machine.slots.iter().map(card).collect::<Vec<_>>().join(", "),
            driver: if machine.is_cuda() { installation::driver()? } else { "none".into() },
            settings: installation::library_settings()?,
            libtorch: Libtorch::loaded_by(&rank_program)?.identity()?,
            build: installation::build(&rank_program)?,
            stock_version: stock_version.into(),
        })
    }

    /// Each condition with its label.
    pub(super) fn list(&self) -> [(&'static str, &str); 11] {
        [
            ("model", &self.model),
            ("model files", &self.files),
            ("dtype", &self.dtype),
            ("executor", &self.executor),
            ("mode", &self.mode),
            ("cards", &self.cards),
            ("driver", &self.driver),
            ("library settings", &self.settings),
            ("libtorch", &self.libtorch),
            ("build", &self.build),
            ("stock version", &self.stock_version),
        ]
    }

    /// How these differ from `earlier`.
    pub(super) fn changes_since(&self, earlier: &Self) -> Vec<String> {
        let pairs = self.list().into_iter().zip(earlier.list());
        let changed = pairs.filter(|(now, then)| now != then);
        changed.map(|((name, now), (_, then))| format!("{name} {then}, now {now}")).collect()
    }
}

/// What the results depend on besides the plan: files, libraries and both of our programs.
pub fn environment_identity(
    llm: &Llm,
    machine: &Machine,
    engine: &EngineOptions,
) -> Result<Vec<String>, UnreadableFile> {
    let (plan, is_cuda) = (llm.model.plan(), machine.is_cuda());
    let rank_program = engine.rank_program.path();
    let libtorch = Libtorch::loaded_by(&rank_program)?;
    let mut parts =
        vec![llm.files.digest()?, libtorch.identity()?, installation::build(&rank_program)?];
    let settings = llm.model.description().bitsandbytes;
    parts.extend(settings.map(|_| libtorch.bitsandbytes(machine)).transpose()?);
    // Under `invariant` the libraries choose kernels and summation orders only in a vision tower.
    if plan.numerics.matches_transformers() || llm.model.description().vision.is_some() {
        parts.push(installation::library_settings()?);
    }
    parts.extend(is_cuda.then(installation::driver).transpose()?);
    Ok(parts)
}

/// Fails if NCCL has fallen back to settings under which it may sum in another order than was
/// verified.
pub fn check_transport(plan: &Plan, nccl: NcclSettings) -> Result<(), EngineError> {
    if !nccl.may_reorder_sums(plan) {
        return Ok(());
    }
    let why = "the links work only with NCCL settings that were not verified";
    Err(EngineError::Halted(HaltReason::BrokenLinks(why.into())))
}

fn executor(options: &PlanOptions, machine: &Machine) -> &'static str {
    match options.tp_fallback {
        _ if !options.allows_tensor_parallel() || machine.slots.len() == 1 => "classic",
        TpFallback::DeviceMap => "tensor_parallel or device_map",
        TpFallback::ReduceGpus => "tensor_parallel or reduce_gpus",
    }
}

fn mode(plan: &Plan, machine: &Machine) -> String {
    let ring = machine.ring_cards(plan.numerics, plan.mode, &plan.ranks);
    let cards = if ring.is_empty() { String::new() } else { format!(" ({})", ring.join(", ")) };
    match plan.mode {
        // Its results do not depend on how many cards the free memory calls for.
        Mode::DeviceMap => format!("{} {}", plan.numerics, plan.mode),
        Mode::TensorParallel => {
            format!("{} {} on {}{cards}", plan.numerics, plan.mode, plan.world_size())
        }
    }
}

fn card(slot: &Slot) -> String {
    match &slot.device {
        Device::Cpu { threads } => format!("{} (threads: {threads})", slot.name),
        Device::Cuda { uuid } => format!("{} ({uuid})", slot.name),
    }
}

#[cfg(test)]
mod tests {
    use crynux_protocol::plan::Numerics::{Invariant, Reference};

    use super::*;

    #[test]
    fn only_a_fallback_that_can_reorder_a_sum_is_refused() {
        let is_refused = |numerics, mode, ranks, nccl| {
            let slot = Slot::cpu("CPU".into(), 1, 0);
            let machine = Machine::new(vec![slot; ranks], crate::devices::Platform::Linux);
            let plan = Plan { mode, ..crate::planner::plan_links(&machine, numerics) };
            matches!(check_transport(&plan, nccl), Err(EngineError::Halted(_)))
        };
        let no_peers = NcclSettings { peer_access: false, ..NcclSettings::default() };
        let no_cumem = NcclSettings { peer_access: true, cumem_host: false, cumem: false };
        assert!(is_refused(Reference, Mode::TensorParallel, 3, no_peers));
        assert!(!is_refused(Reference, Mode::TensorParallel, 3, no_cumem));
        assert!(!is_refused(Reference, Mode::TensorParallel, 2, no_peers));
        assert!(!is_refused(Reference, Mode::DeviceMap, 3, no_peers));
        assert!(!is_refused(Invariant, Mode::TensorParallel, 3, no_peers));
    }
}

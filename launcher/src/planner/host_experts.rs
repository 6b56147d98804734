//! Moves as few experts to host memory as let a model fit its cards. That changes no result.

use std::iter::successors;
use std::sync::Arc;

use crynux_protocol::description::{Description, Layer};
use crynux_protocol::draft::Speculation;
use crynux_protocol::plan::{Plan, RankPlan};

use super::HostExpertsReport;
use super::cache::{Concurrency, with_less_memory};
use super::context::{min_context, wanted_context};
use super::insufficient_memory::{InsufficientMemory, Suggestion};
use super::options::PlanOptions;
use super::parallelism;
use super::placement::Placer;
use super::plan::PlanError;
use super::sharding::movable_experts;
use super::speculation::{PlanInputs, noted};
use crate::util::search::largest;
use crate::util::units::Bytes;

/// Without `--context`. The cache of a longer one would take the place of more experts, which slows
/// every token.
const DEFAULT_CONTEXT: usize = 32_768;

/// A way to fit the cards.
#[derive(Clone, Copy)]
struct Offload {
    context: usize,
    experts: usize,
    /// The least `--host-memory` that allows it.
    needed_bytes: u64,
    fits_the_host: bool,
}

impl PlanInputs<'_> {
    pub fn plan_with_host_experts(
        self,
        drafter: Option<&Description>,
        options: &PlanOptions,
    ) -> Result<Plan, PlanError> {
        let options = PlanOptions { experts_in_host: self.asked_for(options)?, ..options.clone() };
        let may_offload = self.machine.is_cuda()
            && self.model.has_experts()
            && options.numerics().is_split_invariant();
        let plan = match self.plan_with_speculation(drafter, &options) {
            Err(PlanError::DoesNotFit(insufficient)) if may_offload => {
                self.plan_offloaded(drafter, &options, insufficient)?
            }
            Ok(plan) if may_offload => self.lengthened(drafter, &options, plan)?,
            other => other?,
        };
        let Some(report) = HostExpertsReport::new(self.model, &plan, self.links) else {
            return Ok(plan);
        };
        let is_overdrawn = |rank: &RankPlan| {
            let host = self.machine.slots[rank.slot].host;
            (1..rank.host_bytes * host.slots as u64).contains(&host.available_bytes)
        };
        let warning = "that is more host memory than is available now";
        let plan = noted(plan, report.to_string());
        Ok(if plan.ranks.iter().any(is_overdrawn) { noted(plan, warning.into()) } else { plan })
    }

    /// How many experts `--host-experts` moves.
    fn asked_for(self, options: &PlanOptions) -> Result<usize, PlanError> {
        let Some(share) = options.host_experts.filter(|&share| share > 0.0) else { return Ok(0) };
        let counts = self.model.layers.iter().filter_map(Layer::experts).map(|it| it.count);
        match counts.sum::<usize>() {
            0 => Err(PlanError::NoHostExperts("a model with experts")),
            _ if !self.machine.is_cuda() => Err(PlanError::NoHostExperts("GPUs")),
            all => {
                Ok(((share * all as f64).ceil() as usize).min(movable_experts(self.model).sum()))
            }
        }
    }

    /// A model that barely fits would otherwise get a shorter context than one that does not.
    fn lengthened(
        self,
        drafter: Option<&Description>,
        options: &PlanOptions,
        resident: Plan,
    ) -> Result<Plan, PlanError> {
        let first = self.first_context(options);
        if resident.context >= first {
            return Ok(resident);
        }
        let offloads = self.offloads(drafter, options, first)?;
        match offloads.iter().find(|it| it.fits_the_host && it.context > resident.context) {
            Some(offload) => {
                let note =
                    format!("--context {} would keep all experts on the GPUs", resident.context);
                Ok(noted(self.plan_of(drafter, options, offload)?, note))
            }
            None => Ok(resident),
        }
    }

    fn first_context(self, options: &PlanOptions) -> usize {
        options.context.unwrap_or(wanted_context(self.model, options).min(DEFAULT_CONTEXT))
    }

    fn plan_of(
        self,
        drafter: Option<&Description>,
        options: &PlanOptions,
        &Offload { context, experts, .. }: &Offload,
    ) -> Result<Plan, PlanError> {
        let wanted = wanted_context(self.model, options);
        let options =
            PlanOptions { context: Some(context), experts_in_host: experts, ..options.clone() };
        let plan = self.plan_with_speculation(drafter, &options)?;
        let note = format!(
            "the context is shortened from {wanted} to {context} tokens to keep more experts on the \
             GPUs"
        );
        Ok(if context < wanted { noted(plan, note) } else { plan })
    }

    fn plan_offloaded(
        self,
        drafter: Option<&Description>,
        options: &PlanOptions,
        mut insufficient: Box<InsufficientMemory>,
    ) -> Result<Plan, PlanError> {
        let offloads = self.offloads(drafter, options, self.first_context(options))?;
        let best = offloads.iter().find(|offload| offload.fits_the_host);
        let is_allowed = |context| options.context.is_none_or(|asked| asked == context);
        if let Some(offload) = best.filter(|it| is_allowed(it.context)) {
            let plan = self.plan_of(drafter, options, offload)?;
            let mut suggestions = insufficient.suggestions.iter();
            let Some(lower) = suggestions.find(|it| matches!(it, Suggestion::Precision(_))) else {
                return Ok(plan);
            };
            let note = format!("with {} it would fit the GPUs", lower.describe(plan.numerics));
            return Ok(noted(plan, note));
        }

        if let Some(best) = best {
            let suggestions = &mut insufficient.suggestions;
            suggestions.retain(|it| !matches!(it, Suggestion::Context(own) if *own < best.context));
            if !matches!(suggestions.first(), Some(Suggestion::Context(_))) {
                suggestions.insert(0, Suggestion::Context(best.context));
            }
        }
        if let Some(offload) = offloads.first().filter(|it| is_allowed(it.context)) {
            let limits = self.machine.slots.iter().map(|it| it.host.limit(options.host_memory));
            let limit = Bytes(limits.min().unwrap_or_default());
            if offload.experts == options.experts_in_host {
                let needed = Bytes(offload.needed_bytes);
                return Err(PlanError::HostExpertsOverLimit { needed, limit });
            }
            let gib = offload.needed_bytes.div_ceil(1 << 30);
            insufficient
                .suggestions
                .insert(0, Suggestion::HostMemory { gib, limit, context: offload.context });
        }
        Err(PlanError::DoesNotFit(insufficient))
    }

    /// The ways to fit with the `first` context and ever shorter ones, best first, up to one that
    /// the host has room for. Only a drafter that was asked for is worth the place of experts.
    fn offloads(
        self,
        drafter: Option<&Description>,
        options: &PlanOptions,
        first: usize,
    ) -> Result<Vec<Offload>, PlanError> {
        let Self { model, dtype, machine, .. } = self;
        let (parallelism, _) = parallelism::choose(model, machine, options)?;
        let unlimited = PlanOptions {
            drafter: options.draft.as_ref().and(drafter).cloned().map(Arc::new),
            host_memory: Some(u64::MAX),
            experts_in_host: options.experts_in_host.max(1),
            ..options.clone()
        };
        let mut attempts = with_less_memory(&unlimited, true);
        if options.speculation() != Speculation::Off && options.draft.is_none() {
            let plain = PlanOptions { speculate: Some(Speculation::Off), ..unlimited };
            attempts.extend(with_less_memory(&plain, true).pop());
        }
        let placer =
            |it| (Placer::new(model, dtype, it, machine, parallelism), Concurrency::least(it));
        let mut placers = Vec::from_iter(attempts.iter().map(placer));

        let least = min_context(model, &PlanOptions { context: None, ..options.clone() });
        let halve = |&context: &usize| (context > least).then(|| least.max(context / 2));
        let mut offloads = Vec::new();
        for context in successors(Some(first), halve) {
            for (placer, concurrency) in &mut placers {
                offloads.extend(self.fewest_experts(placer, options, context, *concurrency));
                if offloads.last().is_some_and(|offload| offload.fits_the_host) {
                    return Ok(offloads);
                }
            }
        }
        Ok(offloads)
    }

    /// `placer` has no limit on host memory.
    fn fewest_experts(
        self,
        placer: &mut Placer,
        options: &PlanOptions,
        context: usize,
        concurrency: Concurrency,
    ) -> Option<Offload> {
        let most: usize = movable_experts(self.model).sum();
        let mut fits_with_back = |back: usize| {
            placer.set_host_experts(most - back);
            placer.fits(context, concurrency)
        };
        let spare = most.checked_sub(options.experts_in_host.max(1))?;
        let experts = most - fits_with_back(0).then(|| largest(0, spare, fits_with_back))?;
        placer.set_host_experts(experts);
        let ranks = placer.place(context, concurrency)?.ranks;
        let each = || ranks.iter().map(|it| (it.host_bytes, self.machine.slots[it.slot].host));
        Some(Offload {
            context,
            experts,
            needed_bytes: each().map(|(bytes, host)| bytes * host.slots as u64).max()?,
            fits_the_host: each().all(|(bytes, host)| bytes <= host.share(options.host_memory)),
        })
    }
}

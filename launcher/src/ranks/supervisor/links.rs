//! Applies the [`Ladder`](super::ladder::Ladder) to a group: which links a plan uses, and what
//! happens when they fail their check.

use crynux_protocol::links::{LinkCheck, LinkOptions, Transport};
use crynux_protocol::plan::Mode;

use super::faults::Incident;
use super::ladder::{Links, Peers};
use super::rank::Process;
use super::{Action, Deployment, HaltReason, ModelKind, Phase, Supervisor};
use crate::ranks::host::NcclSettings;

impl Supervisor {
    pub fn nccl_settings(&self) -> NcclSettings {
        self.ladder.rung().nccl()
    }

    /// Leaves these out of what `--exchange auto` tries.
    pub fn avoid_transports(&mut self, transports: &[Transport]) {
        self.ladder.avoid(transports);
    }

    pub fn forbid_peer_access(&mut self) {
        self.ladder.forbid_peer_access();
    }

    /// Whether CUDA offers it to any of the group's ranks.
    pub fn has_peer_access(&self) -> bool {
        self.members().iter().any(|&slot| self.ranks[slot].has_peer_access)
    }

    /// What the latest group found of each transport, and what ended the groups before it.
    pub fn link_checks(&self) -> Vec<LinkCheck> {
        let given_up = Transport::ALL.into_iter().filter_map(|transport| {
            Some(LinkCheck::unchosen(transport, Err(self.ladder.failure_of(transport)?.into())))
        });
        self.link_checks.iter().cloned().chain(given_up).collect()
    }

    pub(super) fn link_options(&self) -> LinkOptions {
        let transports = self.ladder.transports().to_vec();
        LinkOptions { transports, step_timeout: self.limits.step_timeout }
    }

    /// NCCL reads its variables once, and under `reference` they fix the order of its sums. So a
    /// plan that needs NCCL with other variables gets new processes.
    pub(super) fn select_links(&mut self, Deployment { kind, plan, .. }: &Deployment) {
        let slots = Vec::from_iter(plan.ranks.iter().map(|rank| rank.slot));
        let (first, has_model) = (&self.ranks[slots[0]], *kind != ModelKind::Nothing);
        let is_local = slots.iter().all(|&slot| self.ranks[slot].machine == first.machine);
        let peers = match slots.len() {
            _ if first.device.uuid().is_none() => Peers::NeedingNoTransport,
            1 if has_model && plan.mode == Mode::TensorParallel => Peers::Absent,
            1 => Peers::NeedingNoTransport,
            _ if !is_local || has_model && plan.all_reduces() => Peers::NeedingNccl,
            _ => Peers::Local,
        };
        self.ladder.select(Links { slots: slots.clone(), mode: plan.mode, peers });
        self.link_checks.clear();
        if !self.ladder.transports().contains(&Transport::Nccl) {
            return;
        }
        let wanted = (plan.numerics, self.nccl_settings());
        for slot in slots {
            let rank = &mut self.ranks[slot];
            if rank.is_alive() && rank.started_for != wanted {
                rank.set_process(Process::Dying, self.now);
                rank.spawned -= 1;
                self.actions.push(Action::Kill { slot });
            }
        }
    }

    pub(super) fn on_links_proven(&mut self) {
        if self.ladder.is_unproven() {
            for LinkCheck { transport, failure, speed, carries_small, carries_large } in
                &self.link_checks
            {
                tracing::debug!(
                    ?failure,
                    ?speed,
                    carries_small,
                    carries_large,
                    "{transport} transport"
                );
            }
        }
        self.ladder.mark_proven();
    }

    /// Whether the group is in its first join over these links, or has just failed in it.
    pub(super) fn is_checking_links(&self) -> bool {
        self.ladder.is_unproven()
            && (matches!(self.phase, Phase::CreatingId | Phase::Joining)
                || matches!(self.incident, Some(Incident::Unexplained { joining: true, .. })))
    }

    /// The link check hung, failed, crashed a rank or carried wrong values. No rank is blamed, and
    /// all are replaced, since whatever failed may have left its mark on any.
    pub(super) fn on_broken_links(&mut self, text: &str) {
        let (members, has_peer_access) = (self.members(), self.has_peer_access());
        let Some(rung) = self.ladder.descend(text, has_peer_access) else {
            let suspects = match members.iter().any(|&slot| self.ranks[slot].machine.is_some()) {
                true => "NCCL_SOCKET_IFNAME and the firewalls between the machines",
                false => "IOMMU and PCIe ACS in the firmware, and the risers",
            };
            let advice = match self.ladder.transports() {
                [] => "check the machine's memory".into(),
                [Transport::Nccl] => {
                    format!("check {suspects}, or set NCCL_DEBUG=INFO to see more")
                }
                _ => format!("use --exchange auto, or check {suspects}"),
            };
            return self.halt(HaltReason::BrokenLinks(format!(
                "{text}, and no other way is left to try; {advice}"
            )));
        };
        let response = format!("trying once more {}", rung.describe());
        self.warn(text, Some(&response));
        for slot in members {
            if self.ranks[slot].is_alive() {
                self.ranks[slot].set_process(Process::Dying, self.now);
                self.actions.push(Action::Kill { slot });
            }
        }
        self.interrupt();
        self.incident = None;
    }
}

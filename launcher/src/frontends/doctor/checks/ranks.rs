//! Checks for ranks that ran no kernel, and for more pinned ranks than CPUs.

use super::{Facts, Finding, INSTALL_DRIVER, Level, join_with_and};
use crate::frontends::doctor::facts::{KernelOutcome, RankProbe};
use crate::ranks::install::REMEDY;
use crate::util::units::count;

/// The CUDA that libtorch's wheels are built for.
const OLDEST_CUDA: (i32, i32) = (13, 0);

pub fn check(facts: &Facts) -> Vec<Finding> {
    let failures = groups(facts, |probe| &probe.kernel).filter_map(|group| failure(&group, facts));
    let oversubscribed =
        groups(facts, |probe| &probe.pinned_to).filter_map(|group| oversubscription(&group));
    failures.chain(oversubscribed).collect()
}

fn groups<T: PartialEq>(
    facts: &Facts,
    key: fn(&RankProbe) -> &T,
) -> impl Iterator<Item = Vec<&RankProbe>> {
    let mut groups: Vec<Vec<&RankProbe>> = Vec::new();
    for probe in &facts.ranks {
        match groups.iter_mut().find(|group| key(group[0]) == key(probe)) {
            Some(group) => group.push(probe),
            None => groups.push(vec![probe]),
        }
    }
    groups.into_iter()
}

fn failure(group: &[&RankProbe], facts: &Facts) -> Option<Finding> {
    let what = match &group[0].kernel {
        KernelOutcome::Ran => return None,
        KernelOutcome::NotStarted(why) => format!("cannot be started: {why}"),
        KernelOutcome::Died(how) => how.clone(),
        KernelOutcome::OutOfMemory(why) | KernelOutcome::Failed(why) => {
            format!("ran no kernel: {why}")
        }
        KernelOutcome::Hung(timeout) => format!("ran no kernel within {timeout:?}"),
    };
    let mut devices: Vec<_> = group.iter().map(|probe| facts.device_label(probe)).collect();
    devices.dedup();
    // The host has put the remedy in some of these.
    let what = what.replace(&format!("; {REMEDY}"), "");
    let problem = format!("a rank on {} {what}", join_with_and(&devices));
    Some(Level::Error.of("kernel", problem, fix(group, facts)))
}

fn fix(group: &[&RankProbe], facts: &Facts) -> String {
    let on_cpu = group.iter().any(|probe| probe.uuid.is_none());
    let exclusive = group.iter().filter_map(|probe| facts.card_of(probe)).find(|it| it.exclusive);
    let cuda = facts.driver.as_ref().and_then(|driver| driver.cuda);
    match (&group[0].kernel, exclusive, cuda) {
        (KernelOutcome::NotStarted(_), ..) => format!("check any --rank-program, or {REMEDY}"),
        (KernelOutcome::Hung(_), ..) if on_cpu => {
            "raise --step-timeout if the machine is busy or libtorch is on a slow disk".into()
        }
        (KernelOutcome::OutOfMemory(_), ..) if on_cpu => {
            "free host memory, or lower --ranks".into()
        }
        _ if on_cpu => format!("take any other torch off LD_LIBRARY_PATH, and {REMEDY}"),
        (.., Some(cuda @ (major, minor))) if cuda < OLDEST_CUDA => {
            format!("{INSTALL_DRIVER}, since this one supports only CUDA {major}.{minor}")
        }
        (KernelOutcome::OutOfMemory(_), ..) => {
            "end the processes that `nvidia-smi` lists there, or leave the card out with --gpus"
                .into()
        }
        (KernelOutcome::Failed(why), ..) if why.contains("libcuda.so.1 is missing") => {
            format!(
                "{INSTALL_DRIVER}, or give the container NVIDIA_DRIVER_CAPABILITIES=compute,utility"
            )
        }
        (KernelOutcome::Failed(why), ..) if why.contains("no kernels for this card") => {
            "use a libtorch that is built for this card, with `crynux-launch setup --torch PATH`, \
             or leave the card out with --gpus"
                .into()
        }
        (KernelOutcome::Failed(_), Some(card), _) => format!(
            "its compute mode keeps processes out; run `sudo nvidia-smi -i {} -c DEFAULT`",
            card.index
        ),
        _ => "look for an Xid error in `sudo dmesg`, and reset the card with `sudo nvidia-smi -r` \
              or reboot; --gpus can leave it out"
            .into(),
    }
}

/// A rank keeps a CPU busy while it queues a prefill's kernels.
fn oversubscription(group: &[&RankProbe]) -> Option<Finding> {
    let cpus = group[0].pinned_to.as_ref().filter(|cpus| cpus.0.len() < group.len())?;
    let problem =
        format!("{} ranks are pinned to {} ({cpus})", group.len(), count(cpus.0.len(), "CPU"));
    let fix = "allow more CPUs of their NUMA node, with `taskset` or Docker's --cpuset-cpus";
    Some(Level::Warning.of("numa", problem, fix))
}

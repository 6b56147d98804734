//! Ranks that ran no kernel, and ranks that crowd their CPUs.

use super::{Facts, Finding, Level, NEW_DRIVER, listed};
use crate::frontends::doctor::facts::{Kernel, Trial};
use crate::ranks::install::REMEDY;
use crate::util::units::count;

/// The CUDA that libtorch's wheels are built for.
const OLDEST_CUDA: (i32, i32) = (13, 0);

pub fn judge(facts: &Facts) -> Vec<Finding> {
    let failures = groups(facts, |trial| &trial.kernel).filter_map(|alike| failure(&alike, facts));
    let crowds = groups(facts, |trial| &trial.pinned_to).filter_map(|alike| crowd(&alike));
    failures.chain(crowds).collect()
}

fn groups<T: PartialEq>(facts: &Facts, key: fn(&Trial) -> &T) -> impl Iterator<Item = Vec<&Trial>> {
    let mut groups: Vec<Vec<&Trial>> = Vec::new();
    for trial in &facts.ranks {
        match groups.iter_mut().find(|group| key(group[0]) == key(trial)) {
            Some(group) => group.push(trial),
            None => groups.push(vec![trial]),
        }
    }
    groups.into_iter()
}

fn failure(alike: &[&Trial], facts: &Facts) -> Option<Finding> {
    let what = match &alike[0].kernel {
        Kernel::Ran => return None,
        Kernel::NotStarted(why) => format!("cannot be started: {why}"),
        Kernel::Died(how) => how.clone(),
        Kernel::OutOfMemory(why) | Kernel::Failed(why) => format!("ran no kernel: {why}"),
        Kernel::Hung(limit) => format!("ran no kernel within {limit:?}"),
    };
    let mut places: Vec<_> = alike.iter().map(|trial| facts.place_of(trial)).collect();
    places.dedup();
    // The host has put the remedy in some of these.
    let what = what.replace(&format!("; {REMEDY}"), "");
    let problem = format!("a rank on {} {what}", listed(&places));
    Some(Level::Error.of("kernel", problem, fix(alike, facts)))
}

fn fix(alike: &[&Trial], facts: &Facts) -> String {
    let on_cpu = alike.iter().any(|trial| trial.uuid.is_none());
    let exclusive = alike.iter().filter_map(|trial| facts.card_of(trial)).find(|it| it.exclusive);
    let cuda = facts.driver.as_ref().and_then(|driver| driver.cuda);
    match (&alike[0].kernel, exclusive, cuda) {
        (Kernel::NotStarted(_), ..) => format!("check any --rank-program, or {REMEDY}"),
        (Kernel::Hung(_), ..) if on_cpu => {
            "raise --step-timeout if the machine is busy or libtorch is on a slow disk".into()
        }
        (Kernel::OutOfMemory(_), ..) if on_cpu => "free host memory, or lower --ranks".into(),
        _ if on_cpu => format!("take any other torch off LD_LIBRARY_PATH, and {REMEDY}"),
        (.., Some(cuda @ (major, minor))) if cuda < OLDEST_CUDA => {
            format!("{NEW_DRIVER}, since this one supports only CUDA {major}.{minor}")
        }
        (Kernel::OutOfMemory(_), ..) => {
            "end the processes that `nvidia-smi` lists there, or leave the card out with --gpus"
                .into()
        }
        (Kernel::Failed(why), ..) if why.contains("libcuda.so.1 is missing") => {
            format!(
                "{NEW_DRIVER}, or give the container NVIDIA_DRIVER_CAPABILITIES=compute,utility"
            )
        }
        (Kernel::Failed(why), ..) if why.contains("no kernels for this card") => {
            "use a libtorch that is built for this card, with `crynux-launch setup --torch PATH`, \
             or leave the card out with --gpus"
                .into()
        }
        (Kernel::Failed(_), Some(card), _) => format!(
            "its compute mode keeps processes out; run `sudo nvidia-smi -i {} -c DEFAULT`",
            card.index
        ),
        _ => "look for an Xid error in `sudo dmesg`, and reset the card with `sudo nvidia-smi -r` \
              or reboot; --gpus can leave it out"
            .into(),
    }
}

/// A rank keeps a CPU busy while it decodes.
fn crowd(alike: &[&Trial]) -> Option<Finding> {
    let cpus = alike[0].pinned_to.as_ref().filter(|cpus| cpus.0.len() < alike.len())?;
    let problem =
        format!("{} ranks are pinned to {} ({cpus})", alike.len(), count(cpus.0.len(), "CPU"));
    let fix = "allow more CPUs of their NUMA node, with `taskset` or Docker's --cpuset-cpus";
    Some(Level::Warning.of("numa", problem, fix))
}

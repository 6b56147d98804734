//! Chooses each task's source and number of drafts, for the most expected tokens in a given time.

use crynux_protocol::draft::{MAX_DRAFTING_TASKS, MAX_DRAFTS};

use super::timings::DraftCosts;

/// Drafts must promise this much more than a plain step gives, since both sides are estimates.
const MIN_SPEEDUP: f32 = 1.05;
/// A less likely draft is not worth a position, even one that seems to be free.
const MIN_CHANCE: f32 = 0.03;

/// What one source could draft for a task.
pub struct Offer {
    pub source: Source,
    /// See [`super::source::DraftSource::chances`].
    pub chances: Vec<f32>,
    pub is_ready: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Launcher,
    Ranks,
}

#[derive(Clone, Copy)]
pub struct Choice<'a> {
    /// The task's index among the offers.
    pub task: usize,
    pub offer: &'a Offer,
    pub count: usize,
}

/// At most `room` drafts in all, from each task's offers. Tasks that get none are left out.
pub fn fastest<'a>(tasks: &'a [Vec<Offer>], room: usize, costs: &DraftCosts) -> Vec<Choice<'a>> {
    let verify_costs =
        Vec::from_iter((1..=costs.max_drafts().min(room)).map(|drafts| costs.verify(drafts)));
    let has_drafter = tasks.iter().flatten().any(|offer| !offer.is_ready);
    let (mut best_speedup, mut best) = (MIN_SPEEDUP, Vec::new());
    for rounds in 0..=if has_drafter { MAX_DRAFTS } else { 0 } {
        let mut choices = best_offers(tasks, rounds);
        // A task's chances fall, so the likeliest drafts of all are the first ones of each task.
        let drafts = choices.iter().enumerate().flat_map(|(index, Choice { offer, count, .. })| {
            offer.chances[..*count].iter().map(move |&chance| (index, chance))
        });
        let mut drafts = Vec::from_iter(drafts.filter(|&(_, chance)| chance >= MIN_CHANCE));
        drafts.sort_by(|one, other| other.1.total_cmp(&one.1));

        let (mut tokens, mut taken, draft_cost) = (costs.rows() as f32, 0, costs.draft(rounds));
        for (count, ((_, chance), cost)) in (1..).zip(drafts.iter().zip(&verify_costs)) {
            tokens += chance;
            let speedup = tokens / costs.rows() as f32 / (cost + draft_cost);
            if speedup > best_speedup {
                (best_speedup, taken) = (speedup, count);
            }
        }
        if taken > 0 {
            choices.iter_mut().for_each(|choice| choice.count = 0);
            drafts[..taken].iter().for_each(|&(index, _)| choices[index].count += 1);
            best = choices;
        }
    }
    best.retain(|choice| choice.count > 0);
    best
}

/// Each task's offer with the most expected tokens, if the ranks draft this many rounds.
fn best_offers(tasks: &[Vec<Offer>], rounds: usize) -> Vec<Choice<'_>> {
    let mut drafting_tasks = 0;
    let best = tasks.iter().enumerate().filter_map(|(task, offers)| {
        let rounds = if drafting_tasks < MAX_DRAFTING_TASKS { rounds } else { 0 };
        let choices = offers.iter().map(|offer| {
            let count = offer.chances.len().min(if offer.is_ready { MAX_DRAFTS } else { rounds });
            (offer.chances[..count].iter().sum::<f32>(), Choice { task, offer, count })
        });
        let (_, best) = choices.max_by(|one, other| one.0.total_cmp(&other.0))?;
        drafting_tasks += usize::from(!best.offer.is_ready);
        Some(best)
    });
    best.collect()
}

/// `count` drafts from each task's last offer, up to `room` in all.
pub fn fixed(tasks: &[Vec<Offer>], mut room: usize, count: usize) -> Vec<Choice<'_>> {
    let choices = tasks.iter().enumerate().filter_map(|(task, offers)| {
        let offer = offers.last()?;
        let count = count.min(offer.chances.len()).min(room);
        room -= count;
        (count > 0).then_some(Choice { task, offer, count })
    });
    let mut drafting_tasks = 0;
    let has_place = |choice: &Choice| {
        drafting_tasks += usize::from(!choice.offer.is_ready);
        choice.offer.is_ready || drafting_tasks <= MAX_DRAFTING_TASKS
    };
    choices.filter(has_place).collect()
}

//! Which cards to use: the largest group of one model, as a Crynux node picks it.

use std::cmp::Reverse;

use serde::Serialize;

use super::card::{Card, CardState};
use super::{DeviceError, DeviceOptions, visibility};
use crate::util::units::count;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Ignored {
    #[serde(flatten)]
    pub card: Card,
    pub reason: String,
}

#[derive(Debug)]
pub(super) struct Selection {
    /// There is at least one card, and they come in rank order.
    pub selected: Vec<Card>,
    pub ignored: Vec<Ignored>,
}

/// Selects among the `visible` ones of `all` cards.
pub(super) fn select(
    all: &[Card],
    visible: Vec<&Card>,
    options: &DeviceOptions,
) -> Result<Selection, DeviceError> {
    let mut remaining = Candidates { cards: all.iter().collect(), ignored: Vec::new() };
    remaining.narrow_to(visible, |_| "hidden by CUDA_VISIBLE_DEVICES".into());
    if let Some(list) = &options.gpus {
        let chosen = visibility::parse_gpus_option(list, all, &remaining.cards)
            .map_err(DeviceError::Gpus)?;
        remaining.narrow_to(chosen, |_| "not in --gpus".into());
    }
    // Going on without a failed card would change the world size, and with it the results.
    for card in &remaining.cards {
        if let CardState::Faulty(fault) = &card.state {
            return Err(DeviceError::Faulty { index: card.index, fault: fault.clone() });
        }
    }
    let whole = remaining.filtered(|card| card.state == CardState::Usable);
    remaining.narrow_to(whole, |_| "divided into MIG instances".into());

    let candidates = remaining.cards.clone();
    let score = |card: &Card| GroupScore::of(&card.name, &candidates);
    let Some(best) = candidates.iter().max_by_key(|card| score(card)) else {
        let reasons =
            remaining.ignored.iter().map(|it| format!("GPU {} is {}", it.card.index, it.reason));
        return Err(DeviceError::NoneUsable(reasons.collect::<Vec<_>>().join(", ")));
    };
    let group = remaining.filtered(|card| card.name == best.name);
    remaining.narrow_to(group, |card| score(card).reason_for_losing(&score(best)));

    let (ranks, option) = match options.ranks {
        _ if options.share_gpu => (1, "--share-gpu uses one card".into()),
        Some(ranks) => (ranks, format!("beyond --ranks {ranks}")),
        None => (remaining.cards.len(), String::new()),
    };
    let too_few = DeviceError::TooFewCards { ranks, selected: remaining.cards.len() };
    remaining.narrow_to(remaining.cards.get(..ranks).ok_or(too_few)?.to_vec(), |_| option.clone());

    remaining.ignored.sort_by_key(|ignored| ignored.card.index);
    Ok(Selection {
        selected: remaining.cards.into_iter().cloned().collect(),
        ignored: remaining.ignored,
    })
}

struct Candidates<'a> {
    cards: Vec<&'a Card>,
    ignored: Vec<Ignored>,
}

impl<'a> Candidates<'a> {
    fn filtered(&self, wanted: impl Fn(&Card) -> bool) -> Vec<&'a Card> {
        self.cards.iter().copied().filter(|card| wanted(card)).collect()
    }

    fn narrow_to(&mut self, kept: Vec<&'a Card>, reason: impl Fn(&Card) -> String) {
        for card in self.filtered(|card| !kept.contains(&card)) {
            self.ignored.push(Ignored { card: card.clone(), reason: reason(card) });
        }
        self.cards = kept;
    }
}

/// Compares the groups of cards of one model. Earlier fields take priority.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GroupScore {
    cards: usize,
    largest_mib: Option<u64>,
    lowest_index: Reverse<Option<u32>>,
}

impl GroupScore {
    fn of(name: &str, cards: &[&Card]) -> GroupScore {
        let group = || cards.iter().filter(|card| card.name == name);
        GroupScore {
            cards: group().count(),
            largest_mib: group().map(|card| card.total_mib).max(),
            lowest_index: Reverse(group().map(|card| card.index).min()),
        }
    }

    fn reason_for_losing(&self, best: &GroupScore) -> String {
        if self.cards < best.cards {
            format!("another model, with {} against {}", count(self.cards, "card"), best.cards)
        } else if self.largest_mib < best.largest_mib {
            "another model, with as many cards but less memory".into()
        } else {
            "another model, with as many cards and as much memory but a higher index".into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(all: &[Card], options: &DeviceOptions) -> Result<Vec<u32>, DeviceError> {
        let selection = select(all, all.iter().collect(), options)?;
        assert_eq!(selection.selected.len() + selection.ignored.len(), all.len());
        Ok(selection.selected.iter().map(|card| card.index).collect())
    }

    #[test]
    fn count_outranks_memory_and_memory_outranks_index() {
        for (models, expected, reason) in [
            (&[("A", 80), ("B", 8), ("B", 8)][..], &[1, 2][..], "1 card against 2"),
            (&[("A", 12), ("A", 12), ("B", 8), ("B", 13)], &[2, 3], "less memory"),
            (&[("B", 24), ("A", 24), ("A", 24), ("B", 24)], &[0, 3], "higher index"),
        ] {
            let (all, options) = (Card::examples(models), DeviceOptions::default());
            assert_eq!(selected(&all, &options).unwrap(), expected);
            let selection = select(&all, all.iter().collect(), &options).unwrap();
            assert!(selection.ignored[0].reason.contains(reason), "{selection:?}");
        }
    }

    #[test]
    fn ranks_take_the_first_cards_in_the_order_given() {
        let all = Card::examples(&[("A", 8); 3]);
        let mut options =
            DeviceOptions { gpus: Some("2,0,1".into()), ranks: Some(2), ..Default::default() };
        assert_eq!(selected(&all, &options).unwrap(), [2, 0]);
        options.ranks = Some(4);
        assert!(matches!(selected(&all, &options), Err(DeviceError::TooFewCards { .. })));
        options.share_gpu = true;
        assert_eq!(selected(&all, &options).unwrap(), [2]);
    }

    #[test]
    fn a_failed_card_is_an_error_until_it_is_left_out() {
        let mut all = Card::examples(&[("A", 8); 3]);
        all[1].state = CardState::Faulty("lost".into());
        all[2].state = CardState::Partitioned;
        let only = |list: &str| DeviceOptions { gpus: Some(list.into()), ..Default::default() };
        assert!(matches!(selected(&all, &only("0-2")), Err(DeviceError::Faulty { index: 1, .. })));
        assert_eq!(selected(&all, &only("0,2")).unwrap(), [0]);
        assert!(selected(&all, &only("2")).unwrap_err().to_string().contains("MIG"));
    }
}

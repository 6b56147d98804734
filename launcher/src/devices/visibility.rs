//! The two lists that narrow the cards: `CUDA_VISIBLE_DEVICES`, read as CUDA reads it, and
//! `--gpus`, in which every mistake is an error. Both give cards in the list's order.

use super::card::Card;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ListError {
    #[error("names GPU {0} twice; list each card once (--share-gpu puts several ranks on one)")]
    Repeated(u32),
    #[error("has {0:?}, which begins more than one GPU's UUID; give more of it")]
    Ambiguous(String),
    #[error("names a MIG instance, but ranks need whole GPUs; name a card that has MIG off")]
    Mig,
    #[error("has {entry:?}, which names no GPU; use a UUID or an index ({indices})")]
    NoSuchCard { entry: String, indices: String },
    #[error("names GPU {0}, which CUDA_VISIBLE_DEVICES hides")]
    Hidden(u32),
    #[error("is empty; list GPUs as in 0,1, or use --device cpu")]
    Empty,
}

#[derive(Debug, Default)]
pub(super) struct Visible<'a> {
    pub cards: Vec<&'a Card>,
    /// Whether the list holds integers, which count cards in CUDA's order.
    pub by_number: bool,
    pub warnings: Vec<String>,
}

/// Whether `value` is a customary way to hide every card, the last of them Slurm's.
pub(super) fn hides_all(value: &str) -> bool {
    matches!(value.trim(), "" | "-1" | "NoDevFiles")
}

pub(super) fn visible_devices<'a>(value: &str, all: &'a [Card]) -> Result<Visible<'a>, ListError> {
    if hides_all(value) {
        return Ok(Visible::default());
    }
    // The first entry decides whether the list is of integers or of UUIDs.
    let by_number = !value.trim_start().starts_with("GPU-");
    let mut visible = Visible { by_number, ..Visible::default() };
    for entry in value.trim().trim_end_matches(',').split(',').map(str::trim) {
        if is_mig(entry) {
            return Err(ListError::Mig);
        }
        let unsigned = entry.strip_prefix('+').unwrap_or(entry);
        let rest = unsigned.trim_start_matches(|c: char| c.is_ascii_digit());
        let digits = &unsigned[..unsigned.len() - rest.len()];
        let card = if by_number { with_index(digits, all) } else { with_uuid(entry, all)? };
        let Some(card) = card else {
            visible.warnings.push(format!(
                "CUDA_VISIBLE_DEVICES ends at {entry:?}, which is not the {} of a GPU",
                if by_number { "index" } else { "UUID" }
            ));
            break;
        };
        if by_number && !rest.is_empty() {
            visible.warnings.push(format!(
                "CUDA reads {entry:?} in CUDA_VISIBLE_DEVICES as {digits}; put commas between GPUs"
            ));
        }
        add(card, &mut visible.cards)?;
    }
    Ok(visible)
}

/// Reads `--gpus`, which counts cards as `nvidia-smi` does and cannot bring back a hidden one.
pub(super) fn parse_gpus_option<'a>(
    list: &str,
    all: &'a [Card],
    visible: &[&Card],
) -> Result<Vec<&'a Card>, ListError> {
    let mut cards = Vec::new();
    for entry in list.split([',', ' ', '\t', '\r', '\n']).filter(|entry| !entry.is_empty()) {
        let unknown = || ListError::NoSuchCard {
            entry: entry.into(),
            indices: all.iter().map(|card| card.index.to_string()).collect::<Vec<_>>().join(", "),
        };
        if is_mig(entry) {
            return Err(ListError::Mig);
        } else if let Some(card) = with_uuid(entry, all)? {
            add(card, &mut cards)?;
            continue;
        }
        let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
        let ends = with_index(first, all).zip(with_index(last, all));
        let (first, last) = ends.filter(|(a, b)| a.index <= b.index).ok_or_else(unknown)?;
        for card in all.iter().filter(|card| (first.index..=last.index).contains(&card.index)) {
            add(card, &mut cards)?;
        }
    }
    match cards.iter().find(|card| !visible.contains(card)) {
        Some(hidden) => Err(ListError::Hidden(hidden.index)),
        None if cards.is_empty() => Err(ListError::Empty),
        None => Ok(cards),
    }
}

fn is_mig(entry: &str) -> bool {
    entry.starts_with("MIG-")
}

fn with_index<'a>(digits: &str, all: &'a [Card]) -> Option<&'a Card> {
    let index: u32 = digits.parse().ok()?;
    all.iter().find(|card| card.index == index)
}

fn with_uuid<'a>(prefix: &str, all: &'a [Card]) -> Result<Option<&'a Card>, ListError> {
    let begins = |card: &&Card| {
        card.uuid.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    if let Some(card) = all.iter().find(|card| card.uuid == prefix && !prefix.is_empty()) {
        return Ok(Some(card));
    }
    match all.iter().filter(begins).collect::<Vec<_>>()[..] {
        _ if prefix.len() < "GPU-".len() => Ok(None),
        [] => Ok(None),
        [card] => Ok(Some(card)),
        _ => Err(ListError::Ambiguous(prefix.into())),
    }
}

fn add<'a>(card: &'a Card, cards: &mut Vec<&'a Card>) -> Result<(), ListError> {
    if cards.contains(&card) {
        return Err(ListError::Repeated(card.index));
    }
    cards.push(card);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn indices(cards: &[&Card]) -> Vec<u32> {
        cards.iter().map(|card| card.index).collect()
    }

    #[test]
    fn the_variable_is_read_as_cuda_reads_it() {
        let all = Card::examples(&[("A", 1); 3]);
        for (value, expected, warns) in [
            ("", &[][..], false),
            ("-1", &[], false),
            ("2,1", &[2, 1], false),
            (" 0, +2,\r", &[0, 2], false),
            ("0,2,-1,1", &[0, 2], true),
            ("1,3,0", &[1], true),
            ("0,,1", &[0], true),
            ("0-2", &[0], true),
            ("all", &[], true),
            ("99999999999999999999", &[], true),
            ("GPU-2a,GPU-0", &[2, 0], false),
            ("GPU-1a,GPU-7,GPU-0a", &[1], true),
            ("GPU-1a,0", &[1], true),
            ("0,GPU-1a", &[0], true),
        ] {
            let visible = visible_devices(value, &all).unwrap();
            assert_eq!(indices(&visible.cards), expected, "{value}");
            assert_eq!(!visible.warnings.is_empty(), warns, "{value}");
        }
        for (value, error) in [
            ("0,0", ListError::Repeated(0)),
            ("GPU-1,GPU-1a", ListError::Repeated(1)),
            ("GPU-", ListError::Ambiguous("GPU-".into())),
            ("MIG-1a", ListError::Mig),
        ] {
            assert_eq!(visible_devices(value, &all).unwrap_err(), error);
        }
    }

    #[test]
    fn the_option_takes_ranges_and_never_widens_the_set() {
        let all = Card::examples(&[("A", 1); 5]);
        let visible: Vec<&Card> = all[..4].iter().collect();
        let choose = |list| parse_gpus_option(list, &all, &visible).map(|cards| indices(&cards));
        assert_eq!(choose("3, 0-1 gpu-2"), Ok(vec![3, 0, 1, 2]));
        assert_eq!(choose("3-4"), Err(ListError::Hidden(4)));
        assert_eq!(choose("0-2,1"), Err(ListError::Repeated(1)));
        assert_eq!(choose(" "), Err(ListError::Empty));
        for list in ["5", "-1", "2-1", "0-4000000000", "GPU-9", "one"] {
            assert!(matches!(choose(list), Err(ListError::NoSuchCard { .. })), "{list}");
        }
    }
}

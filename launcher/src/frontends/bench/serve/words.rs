//! Random text for prompts.

use std::sync::LazyLock;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// Common words of one length, so that nearly any tokenizer gives each the same number of tokens.
static WORDS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    "able area away back ball bank base best bill blue body book both call card care case city \
     club cold come cost dark data date deal deep door down draw drop each east easy edge face \
     fact fall farm fast feel file film find fine fire firm fish five food foot form four free \
     full game girl give goal gold good grow hair half hand hard head hear help high hold home \
     hope hour idea keep kind king know land last late lead left life line list live long look \
     main make many mind move name near need news next note open page park part plan play read \
     rest road room rule side sign size song star step talk team time town tree turn view wall \
     week work"
        .split(' ')
        .collect()
});

/// What a message is for. Each gets other words from the same seed.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    System,
    Probe,
    Turn { chat: u32, turn: u32 },
}

/// A message whose words depend on nothing but the arguments.
pub fn message(seed: u32, purpose: Purpose, words: usize) -> Value {
    let (role, chat, turn) = match purpose {
        Purpose::System => ("system", u32::MAX, 0),
        Purpose::Probe => ("user", u32::MAX, 1),
        Purpose::Turn { chat, turn } => ("user", chat, turn),
    };
    let draw =
        |block: u32| Sha256::digest([seed, chat, turn, block].map(u32::to_le_bytes).concat());
    let drawn = (0..).flat_map(draw).map(|byte| WORDS[usize::from(byte) % WORDS.len()]);
    json!({"role": role, "content": Vec::from_iter(drawn.take(words)).join(" ")})
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn words_are_distinct_and_of_one_length() {
        assert!(WORDS.iter().all(|word| word.len() == 4));
        assert_eq!(BTreeSet::from_iter(WORDS.iter()).len(), WORDS.len());
    }

    #[test]
    fn no_two_messages_begin_alike() {
        let turns = (0..50).flat_map(|chat| (0..3).map(move |turn| Purpose::Turn { chat, turn }));
        let purposes = Vec::from_iter(turns.chain([Purpose::System, Purpose::Probe]));
        let starts = purposes.iter().flat_map(|&purpose| {
            [1, 2].map(|seed| message(seed, purpose, 4)["content"].to_string())
        });
        assert_eq!(BTreeSet::from_iter(starts).len(), 2 * purposes.len());
    }
}

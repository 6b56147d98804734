//! Stop strings as in OpenAI's API: the text ends before the first one that is completed.

use std::sync::Arc;

#[derive(Clone, Debug, Default)]
pub struct StopFilter {
    strings: Arc<[String]>,
    /// Buffered text that may be the start of a stop string.
    buffer: String,
    /// The index of the string that has been found.
    matched: Option<usize>,
}

impl StopFilter {
    pub fn new(strings: Arc<[String]>) -> Self {
        Self { strings, buffer: String::new(), matched: None }
    }

    pub fn matched(&self) -> Option<&str> {
        self.matched.map(|index| self.strings[index].as_str())
    }

    /// Returns the text that is certain to come before any stop.
    pub fn push(&mut self, text: &str) -> String {
        if self.matched.is_some() {
            return String::new();
        }
        self.buffer.push_str(text);
        let found = |(index, string): (usize, &String)| {
            self.buffer.find(string).map(|at| (at + string.len(), at, index))
        };
        if let Some((_, start, index)) = self.strings.iter().enumerate().filter_map(found).min() {
            self.matched = Some(index);
            self.buffer.truncate(start);
            return self.finish();
        }
        let may_begin =
            |&at: &usize| self.strings.iter().any(|it| it.starts_with(&self.buffer[at..]));
        let partial_match = self.buffer.char_indices().map(|(at, _)| at).find(may_begin);
        self.buffer.drain(..partial_match.unwrap_or(self.buffer.len())).collect()
    }

    /// Returns the buffered text.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.buffer)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_what_may_begin_a_stop_is_held_back() {
        let mut filter = StopFilter::new(["END".to_owned()].into());
        let given = ["aE", "Nb", "EN", "Dc", "d"].map(|text| filter.push(text));
        assert_eq!(given, ["a", "ENb", "", "", ""]);
        assert_eq!(filter.matched(), Some("END"));
    }

    #[test]
    fn the_cut_does_not_depend_on_the_pieces() {
        let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
        let strings = prop::collection::vec("[abé]{1,4}", 0..3);
        proptest!(config, |(strings in strings, pieces in prop::collection::vec("[abé]{0,3}", 0..8))| {
            let text = pieces.concat();
            let ends = (0..=text.len()).filter(|&end| text.is_char_boundary(end));
            let cut = |end| strings.iter().filter_map(|it| text[..end].strip_suffix(it)).min();
            let expected = ends.filter_map(cut).next().unwrap_or(&text);

            let mut filter = StopFilter::new(strings.clone().into());
            let given: String = pieces.iter().map(|piece| filter.push(piece)).collect();
            prop_assert_eq!(given + &filter.finish(), expected);
        });
    }
}

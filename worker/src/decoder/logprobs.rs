//! Log-probabilities. They are summed on the host in index order, so that they are as
//! reproducible as the logits.

use crynux_protocol::job::Token;
use crynux_protocol::step::Logprobs;

#[derive(Clone)]
pub struct Distribution {
    logits: Vec<f32>,
    alternatives: usize,
}

impl Distribution {
    pub fn new(logits: Vec<f32>, alternatives: usize) -> Self {
        Self { logits, alternatives }
    }

    pub fn logprobs(&self, chosen: Token) -> Logprobs {
        let largest = self.logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = self.logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
        // JSON has no infinity, and ranks compare their outputs for equality.
        let logprob = |logit: f32| ((f64::from(logit - largest) - total.ln()) as f32).max(f32::MIN);

        let mut top = Vec::<(Token, f32)>::with_capacity(self.alternatives + 1);
        for (token, &logit) in (0..).zip(&self.logits) {
            let is_full = top.len() == self.alternatives;
            if !is_full || top.last().is_some_and(|&(_, least)| logit > least) {
                let index = top.partition_point(|&(_, other)| other >= logit);
                top.insert(index, (token, logit));
                top.truncate(self.alternatives);
            }
        }
        top.iter_mut().for_each(|(_, logit)| *logit = logprob(*logit));
        let chosen = self.logits.get(chosen as usize).map_or(f32::MIN, |&logit| logprob(logit));
        Logprobs { chosen, top }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_go_to_the_lower_token_and_nothing_is_infinite() {
        let logits = vec![3.0, f32::NEG_INFINITY, 3.0 + 2_f32.ln(), 3.0];
        let Logprobs { chosen, top } = Distribution::new(logits, 2).logprobs(1);
        assert_eq!(chosen, f32::MIN);
        let [(2, half), (0, quarter)] = top[..] else { panic!("{top:?}") };
        assert!((half.exp() - 0.5).abs() < 1e-6 && (quarter.exp() - 0.25).abs() < 1e-6);
    }
}

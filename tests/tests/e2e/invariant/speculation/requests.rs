//! The requests that every source of drafts meets, with their answers under plain decoding.
//!
//! Random models agree with no drafter, so most of these leave them only three letters.

use crynux_launch::engine::{Finish, Request};
use crynux_launch::text::grammar::Grammar;
use crynux_launch::text::llm::Llm;
use crynux_protocol::job::{Job, SamplingFilters, Token};

use crate::invariant::caching::jobs::{greedy, in_two_sampled_rows, with_a_picture};
use crate::invariant::caching::rig::{Answer, Rig};

const LETTERS: [Token; 3] = [b'a' as Token, b'b' as Token, b'c' as Token];
/// Every answer crosses into a second page, and passes the end of a sliding window.
const PROMPT_TOKENS: usize = 50;
const NEW_TOKENS: usize = 32;
/// Where the answers that end early do so. With right drafts, no pass of 8 positions ends there.
const EARLY_END: usize = 21;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Greedy,
    Sampled,
    Grammar,
    /// It has the first tokens of [`Kind::Hot`], and then ends by this cause.
    Ends(Cause),
    /// So hot that any two models often make the same token of one random number.
    Hot,
    Picture,
    TwoRows,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Eos,
    StopCondition,
    Length,
}

pub struct Requests {
    jobs: Vec<(Kind, Job)>,
    pub answers: Vec<Answer>,
    hot_tokens: Vec<Token>,
}

impl Requests {
    /// `plain` must not speculate. The last request has 100 tokens.
    pub fn new(plain: &Rig) -> Self {
        let hot = sampled(job(1, NEW_TOKENS), 100.0);
        let hot_tokens = plain.alone(hot.clone().into()).rows.remove(0);
        let is_new = |&at: &usize| !hot_tokens[..at].contains(&hot_tokens[at]);
        let eos_tokens = vec![hot_tokens[(EARLY_END..).find(is_new).unwrap()]];
        let mut jobs = vec![
            (Kind::Greedy, with_letters(job(2, NEW_TOKENS))),
            (Kind::Greedy, with_penalties(with_letters(job(3, NEW_TOKENS)))),
            (Kind::Greedy, with_history_rules(with_letters(job(4, NEW_TOKENS)))),
            (Kind::Sampled, with_history_rules(sampled(with_letters(job(5, NEW_TOKENS)), 2.0))),
            (Kind::Grammar, with_penalties(with_letters(job(6, NEW_TOKENS)))),
            (Kind::Grammar, sampled(with_letters(job(7, NEW_TOKENS)), 2.0)),
            (Kind::Ends(Cause::Eos), Job { eos_tokens, ..hot.clone() }),
            (Kind::Ends(Cause::StopCondition), hot.clone()),
            (Kind::Ends(Cause::Length), Job { max_new_tokens: EARLY_END, ..hot.clone() }),
            (Kind::Hot, hot),
            (Kind::TwoRows, in_two_sampled_rows(job(8, NEW_TOKENS))),
        ];
        if plain.llm.vision().is_some() {
            let picture = with_a_picture(&plain.llm, 1, NEW_TOKENS);
            jobs.push((
                Kind::Picture,
                sampled(with_letters(Job { sampling: Default::default(), ..picture }), 4.0),
            ));
        }
        jobs.push((Kind::Sampled, with_penalties(sampled(with_letters(job(9, 100)), 2.0))));

        let mut all = Self { jobs, answers: Vec::new(), hot_tokens };
        all.answers = all.requests(&plain.llm).into_iter().map(|it| plain.alone(it)).collect();
        for (kind, answer) in all.kinds().zip(&all.answers) {
            let Kind::Ends(cause) = kind else { continue };
            let finish = if cause == Cause::Length { Finish::MaxNewTokens } else { Finish::Stop };
            assert!(answer.finish == finish && answer.rows[0].len() < NEW_TOKENS, "{cause:?}");
        }
        all
    }

    pub fn kinds(&self) -> impl Iterator<Item = Kind> {
        self.jobs.iter().map(|&(kind, _)| kind)
    }

    pub fn requests(&self, llm: &Llm) -> Vec<Request> {
        let request = |(kind, job): &(Kind, Job)| {
            let mut request = Request::from(job.clone());
            if *kind == Kind::Grammar {
                let lark = r#"start: ("ab" | "ba" | "bb" | "ccc")+"#;
                let grammar = Grammar::compile(llm.grammar_vocabulary().unwrap(), lark).unwrap();
                request.grammar = Some(grammar.matcher(&job.eos_tokens));
            }
            if *kind == Kind::Ends(Cause::StopCondition) {
                // Like a stop string, it must see each token once and in order.
                let (stop, mut seen) = (self.hot_tokens[..EARLY_END].to_vec(), Vec::new());
                request.stop_condition = Some(Box::new(move |tokens| {
                    seen.extend_from_slice(tokens);
                    seen == stop
                }));
            }
            request
        };
        self.jobs.iter().map(request).collect()
    }

    /// The same with scripted drafts, some of which are wrong, alone or in a row. They go on being
    /// right past an early end, and the first request has none.
    pub fn scripted(&self, llm: &Llm) -> Vec<Request> {
        let mut requests = self.requests(llm);
        for ((request, kind), answer) in requests.iter_mut().zip(self.kinds()).zip(&self.answers) {
            let tokens = if let Kind::Ends(_) = kind { &self.hot_tokens } else { &answer.rows[0] };
            let wrong = |token| if token == LETTERS[0] { LETTERS[1] } else { LETTERS[0] };
            let is_wrong = |at| [3, 4, 10, 18].contains(&(at % 29));
            let draft = |(at, &token)| if is_wrong(at) { wrong(token) } else { token };
            request.scripted_drafts = Some(tokens.iter().enumerate().map(draft).collect());
        }
        requests[0].scripted_drafts = Some(Vec::new());
        requests
    }
}

fn job(seed: u64, new_tokens: usize) -> Job {
    Job { seed, sampling: Default::default(), ..greedy(seed, PROMPT_TOKENS, new_tokens) }
}

fn with_letters(mut job: Job) -> Job {
    job.sampling.offsets.bias = LETTERS.map(|letter| (letter, 100.0)).into();
    job
}

fn sampled(mut job: Job, temperature: f64) -> Job {
    job.sampling.draw =
        Some(SamplingFilters { temperature: Some(temperature), ..Default::default() });
    job
}

fn with_penalties(mut job: Job) -> Job {
    job.sampling.repetition_penalty = Some(1.3);
    (job.sampling.offsets.presence_penalty, job.sampling.offsets.frequency_penalty) = (0.5, 0.4);
    job
}

fn with_history_rules(mut job: Job) -> Job {
    job.sampling.rules.no_repeat_ngram = Some(5);
    job.sampling.rules.bad_words = vec![vec![LETTERS[2], LETTERS[0], LETTERS[1]]];
    job
}
